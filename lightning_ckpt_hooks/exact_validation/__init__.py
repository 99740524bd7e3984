"""Evaluate without a distributed sampler's padding. Start at `unpadded.py`."""
