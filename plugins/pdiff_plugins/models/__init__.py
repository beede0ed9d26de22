"""Models: losses from training clips, and error maps from any clips."""
