"""A rank's place in its data loaders, and the way back to it."""
