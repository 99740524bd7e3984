"""What several capabilities need to know of modules, loaders, random state and user code."""
