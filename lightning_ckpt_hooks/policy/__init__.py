"""Argument checks, file names, schedules and score comparison: plain data in and out."""
