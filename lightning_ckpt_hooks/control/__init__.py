"""`ckpt-hooks status`, `save` and `stop`: both ends of the talk between the command line and a live run."""
