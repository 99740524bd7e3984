import errno
import fcntl
import os
import shutil

import pytest

from lightning_ckpt_hooks import IntervalCheckpoint
from lightning_ckpt_hooks.directory.lock import LOCK, Lock
from lightning_ckpt_hooks.filesystems.local import LocalStore
from tests.kit import at, fit


def test_a_run_whose_folder_was_deleted_leaves_the_lock_of_the_next_one():
    locks = []

    def start_another(made):
        shutil.rmtree("ckpts", ignore_errors=True)
        os.makedirs("ckpts", exist_ok=True)
        locks.append(Lock(LocalStore(os.path.abspath("ckpts"))))

    fit(IntervalCheckpoint("ckpts"), at("on_train_batch_start", start_another, 1), max_epochs=1)
    with pytest.raises(RuntimeError, match="Another live run"):
        fit(IntervalCheckpoint("ckpts"), max_epochs=1)
    locks[0].release()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_trains_and_keeps_no_lock_file(monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert fit(IntervalCheckpoint("ckpts"), max_epochs=1).global_step == 4
    assert LOCK not in os.listdir("ckpts")
