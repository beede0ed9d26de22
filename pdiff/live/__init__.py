"""Watching cameras: each source is read on its own thread, and one thread scores them all."""
