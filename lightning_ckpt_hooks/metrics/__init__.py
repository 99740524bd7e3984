"""Values over all ranks, judged once: when they are reduced, and who sees them."""
