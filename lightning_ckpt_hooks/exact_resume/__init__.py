"""Go on from a checkpoint bit for bit. Start at `resumer.py`."""
