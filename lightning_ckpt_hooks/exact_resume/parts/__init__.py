"""The state of a rank that Lightning's checkpoint lacks, one kind a file."""
