"""Large files go around the page cache, and hold the same bytes as without that."""

import errno
import fcntl
import io
import os
import random
import resource
import tempfile
from pathlib import Path

import pytest
import torch

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.filesystems import uncached
from lightning_ckpt_hooks.filesystems.durable import FullWriter
from lightning_ckpt_hooks.filesystems.local import LocalStore
from tests.kit import Model, fit, load, names
from tests.ranks import on_ranks

BLOCK = 1 << 16
SIZES = [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 3 * BLOCK - 1, 5 * BLOCK, 5 * BLOCK + 513]


@pytest.fixture
def on_disk(monkeypatch):
    """A container's own file system hides its disk, and mostly takes direct I/O all the same."""
    try:
        os.close(os.open("probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    monkeypatch.setattr(uncached, "_is_on_disk", lambda descriptor: True)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(uncached, "BLOCK", BLOCK)


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def some_bytes(size):
    return random.Random(size).randbytes(size)


class Noting(io.FileIO):
    """Notes the size of each write, and whether it was direct. `fault` takes the place of the second direct one."""

    def __init__(self, path, fault=io.FileIO.write):
        super().__init__(path, "xb")
        self.writes, self.fault = [], fault

    def write(self, data):
        self.writes.append((len(data), is_direct(self)))
        is_faulty = [direct for _, direct in self.writes][-3:] == [False, True, True]
        return (self.fault if is_faulty else io.FileIO.write)(self, data)


def write_to(file, data):
    with file:
        FullWriter(writer := uncached.UncachedWriter(file)).write(data)
        writer.finish()
    assert Path(file.name).read_bytes() == data
    return file.writes


@pytest.mark.parametrize("is_on_disk", [True, False])
@pytest.mark.parametrize("size", SIZES)
def test_a_file_and_its_copy_hold_what_was_written(on_disk, small_blocks, monkeypatch, size, is_on_disk):
    def fill(stream):
        dice, source = random.Random(0), io.BytesIO(data)
        while piece := source.read(dice.choice([1, 100, 4096, BLOCK, 2 * BLOCK + 7])):
            assert stream.write(piece) == len(piece)

    monkeypatch.setattr(uncached, "_is_on_disk", lambda descriptor: is_on_disk)
    data, store = some_bytes(size), LocalStore(os.path.abspath("folder"))
    store.write("file", fill)
    store.duplicate("copy", store, "file")
    assert {path.name: path.read_bytes() for path in Path("folder").iterdir()} == {"file": data, "copy": data}


def test_a_disk_gets_all_but_the_first_block_and_the_rest_directly(on_disk, small_blocks):
    writes = write_to(Noting("file"), some_bytes(4 * BLOCK + 5))
    assert writes == [(BLOCK, False), *[(BLOCK, True)] * 3, (5, False)]


def test_a_file_system_without_a_disk_gets_no_direct_writes(small_blocks):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert write_to(Noting(f"{folder}/file"), some_bytes(3 * BLOCK)) == [(BLOCK, False)] * 3


def refuse(*_):
    raise OSError(errno.EINVAL, "Invalid argument")


@pytest.mark.parametrize("fault", [refuse, lambda file, data: io.FileIO.write(file, data[:4096])])
def test_a_direct_write_that_is_refused_or_cut_short_goes_on_through_the_cache(on_disk, small_blocks, fault):
    writes = write_to(Noting("file", fault), some_bytes(5 * BLOCK + 5))
    assert [direct for _, direct in writes] == [False, True, True, False, False, False, False]


@pytest.mark.parametrize("fault", [None, "refused", "cut short"])
def test_a_copy_is_direct_for_as_long_as_that_works(on_disk, small_blocks, monkeypatch, fault):
    def pwrite(descriptor, data, offset):
        direct.append(is_direct(descriptor))
        if offset == BLOCK and fault:
            return refuse() if fault == "refused" else original(descriptor, memoryview(data)[:4096], offset)
        return original(descriptor, data, offset)

    original, direct, store = os.pwrite, [], LocalStore(os.getcwd())
    monkeypatch.setattr(os, "pwrite", pwrite)
    monkeypatch.setattr(fcntl, "ioctl", refuse)  # No reflinks.
    Path("file").write_bytes(data := some_bytes(4 * BLOCK + 5))
    store.duplicate("copy", store, "file")
    assert direct == [True] * {None: 4, "refused": 2, "cut short": 4}[fault]
    assert Path("copy").read_bytes() == data


@pytest.mark.parametrize("room", [2 * BLOCK, 2 * BLOCK + 100, 2 * BLOCK + 4096, 3 * BLOCK + 1])
def test_a_file_that_does_not_fit_is_an_error_and_replaces_nothing(on_disk, small_blocks, room):
    def work(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(OSError, match="too large"):
            store.write("old", lambda stream: stream.write(data))
        with pytest.raises(OSError, match="too large"):
            store.duplicate("old", LocalStore(os.getcwd()), "file")

    Path("file").write_bytes(data := some_bytes(3 * BLOCK + 5))
    store = LocalStore(os.path.abspath("folder"))
    store.write("old", lambda stream: stream.write(b"old"))
    on_ranks(work, 1)
    assert {path.name: path.read_bytes() for path in Path("folder").iterdir()} == {"old": b"old"}


@pytest.mark.parametrize("background", [True, False])
def test_a_checkpoint_of_several_blocks_is_whole_under_each_name(on_disk, background):
    model = Model([1], ballast=uncached.BLOCK - 1000)
    model.ballast.normal_()
    savers = IntervalCheckpoint("ckpts", background=background), BestCheckpoint("ckpts", monitor="score", mode="max")
    fit(*savers, model=model)
    assert names() == ["best-epoch=0-step=4-score=1.0000.ckpt", "epoch=0-step=4.ckpt", "last.ckpt"]
    assert all(torch.equal(load(f"ckpts/{name}")["state_dict"]["ballast"], model.ballast) for name in names())
    assert main(["verify", "ckpts"]) == 0
