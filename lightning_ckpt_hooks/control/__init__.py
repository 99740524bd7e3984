"""`ckpt-hooks status`, `save` and `stop`: the command's side and the live run's side."""
