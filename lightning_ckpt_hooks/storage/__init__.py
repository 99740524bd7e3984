"""Stage, write, commit, verify and list. Listing and verifying do not import torch."""
