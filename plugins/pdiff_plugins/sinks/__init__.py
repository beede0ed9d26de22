"""Where `pdiff watch` sends its events."""
