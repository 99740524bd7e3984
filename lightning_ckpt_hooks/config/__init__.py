"""Callbacks from a config, ours or another trainer's."""
