"""Measurements of speed, delay and memory, for `pdiff bench`."""
