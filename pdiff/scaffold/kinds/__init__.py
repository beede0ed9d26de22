"""What `pdiff plugins new` starts from. Each module is named for its kind."""
