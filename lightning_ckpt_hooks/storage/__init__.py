"""Snapshot, write, commit, verify and list. Only `snapshot`, `serialize` and `weights` import torch."""
