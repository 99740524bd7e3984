"""`CheckpointMirror`: a second copy of a checkpoint folder, kept current in the background."""
