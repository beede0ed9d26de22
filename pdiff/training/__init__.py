"""From normal footage to a model folder."""
