"""End a launch at a point that is counted: in a hook, or at a stage of a commit."""

import errno
import os
import signal
from contextlib import suppress
from pathlib import Path

import lightning.pytorch as L

from lightning_ckpt_hooks import list_checkpoints
from lightning_ckpt_hooks.directory.lease import LEASE
from lightning_ckpt_hooks.filesystems.local import LocalStore
from tests.kit import STATUS_FILE

HOOKS = """
    on_train_start on_train_epoch_start on_train_batch_start on_before_backward on_train_batch_end on_validation_start
    on_validation_batch_end on_validation_end on_train_epoch_end on_save_checkpoint on_train_end
"""
STORE_CALLS = "write", "rename", "append", "remove"


class Killer(L.Callback):
    """Without a kill, it only counts."""

    def __init__(self, rank, kill=None, point=0):
        self.rank, self.kill, self.point = rank, kill, point
        self.counts = {"hook": 0, "commit": 0}
        Path(f"pid-{rank}").write_text(str(os.getpid()))
        for name in HOOKS.split():
            setattr(self, name, lambda *_, **__: self.reach("hook"))
        for name in STORE_CALLS:
            setattr(LocalStore, name, self.counted(getattr(LocalStore, name)))

    def counted(self, call):
        """A write is killed with its temporary file whole, just before the rename."""

        def method(store, name, *args, **kwargs):
            changes = call.__name__ != "remove" or os.path.exists(store.path(name))
            if changes and STATUS_FILE not in name and LEASE not in name:  # The clock would shift the count.
                self.reach("commit")
            return call(store, name, *args, **kwargs)

        return method

    def reach(self, kind):
        self.counts[kind] += 1
        kill = self.kill
        if not kill or kind != counted_kind(kill) or self.counts[kind] != self.point:
            return
        if kill.kind == "sigterm" and self.rank == kill.rank:
            os.kill(os.getpid(), signal.SIGTERM)
        elif kill.kind != "sigterm" and self.rank == 0:
            for path in sorted(Path().glob("pid-*"), reverse=True):  # This rank last.
                with suppress(ProcessLookupError):
                    os.kill(int(path.read_text()), signal.SIGKILL)


def counted_kind(kill):
    return "commit" if kill.kind == "commit" else "hook"


class Outage(L.Callback):
    """From a hook on, or from the launch, the mirror refuses a number of calls."""

    def __init__(self, hook, calls):
        self.hooks_left, self.calls, self.left = hook, calls, 0
        if not hook and list_checkpoints("ckpts"):  # Without a local file, the launch would rightly fail.
            self.left = calls
        for name in HOOKS.split():
            setattr(self, name, lambda *_, **__: self.count_hook())
        for name in "list", "stat", "open", *STORE_CALLS:
            setattr(LocalStore, name, self.refusing(getattr(LocalStore, name)))

    def count_hook(self):
        self.hooks_left -= 1
        if self.hooks_left == 0:
            self.left = self.calls

    def refusing(self, call):
        def method(store, *args, **kwargs):
            if self.left > 0 and "far" in Path(store.url).parts:
                self.left -= 1
                raise OSError(errno.EIO, "The mirror is down")
            return call(store, *args, **kwargs)

        return method
