"""Which process has written a file, and whether it lives. Only Linux can tell, and only on the same machine."""

import os
from contextlib import suppress


def pid_space() -> str | None:
    """Identifies this machine's boot and pid namespace. None where that cannot be told."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as stream:
        return f"{stream.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def start_of(pid: int) -> str | None:
    """When a process began, which tells it from a later one with the same id. None if it has ended."""
    with suppress(OSError), open(f"/proc/{pid}/stat") as stream:
        state, *rest = stream.read().rpartition(")")[2].split()
        return None if state == "Z" else rest[18]
    return None


def lives(space: str | None, pid: int, started: str | None) -> bool | None:
    """None if that cannot be told."""
    if space is None or space != pid_space():
        return None
    if found := start_of(pid):
        return found == started
    return False if start_of(1) else None  # If /proc hides other users' processes, it hides pid 1 too.
