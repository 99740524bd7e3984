"""Folders on a disk, at an fsspec URL and on S3, in which a file appears whole or not at all."""
