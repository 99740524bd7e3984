"""A rank's position in its data loaders: how it is recorded and restored."""
