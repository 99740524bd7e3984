"""When a run must end early: signals, time limits and crashes."""
