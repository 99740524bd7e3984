"""From "due" to "committed": decide, plan, dump, stage, write, prune and report."""
