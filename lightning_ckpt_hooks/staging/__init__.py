"""Copy a checkpoint into host buffers, so that training can go on while it is written."""
