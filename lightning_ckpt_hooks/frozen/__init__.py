"""`save_frozen=False`: leave unchanged frozen parameters out of a file, and fill them in on load."""
