"""A job that is launched again is one run: one folder, one curve, and the settings that were asked for."""
