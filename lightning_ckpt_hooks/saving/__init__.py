"""From "a save is due" to "committed". Start at `driver.py`."""
