"""Fused reductions, and flags that the ranks agree on."""
