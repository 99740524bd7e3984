"""Which files are due, and which they make obsolete: one kind of saver a file."""
