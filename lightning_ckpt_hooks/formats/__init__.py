"""The bytes of a file: write, describe, verify and load."""
