"""Random state, submodules and the parts of a loader. It knows torch, and not Lightning."""
