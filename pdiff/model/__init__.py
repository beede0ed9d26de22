"""A recipe built into modules, and the folder that keeps it."""
