"""Finding footage, decoding it, and bringing it to a model's size and frame rate."""
