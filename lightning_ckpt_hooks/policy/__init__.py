"""When to act, which score is better and what to keep: plain data in and out."""
