"""Which file "last" and "best" mean, how it reaches every rank, and warm starts."""
