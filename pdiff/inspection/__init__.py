"""`pdiff inspect`: all that a model made of one frame."""
