"""From frames to scores, regions and events."""
