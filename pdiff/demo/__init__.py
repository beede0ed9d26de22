"""A generated scene, and the demo that learns it."""
