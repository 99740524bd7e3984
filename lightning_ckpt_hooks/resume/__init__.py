"""Going on from a checkpoint, bit for bit or from its weights."""
