"""Our zip writer, compared with torch's."""

import io
import mmap
import zipfile

import pytest
import torch

from lightning_ckpt_hooks.formats import footer
from lightning_ckpt_hooks.formats.quick_pickle import quick_pickle
from lightning_ckpt_hooks.formats.serialize import serialize

FIELDS = "filename", "header_offset", "flag_bits", "CRC", "compress_size", "file_size", "extra"


def tensors():
    torch.manual_seed(0)
    sizes = [0, 1, 63, 64, 5000, footer.CHUNK // 16, footer.CHUNK // 4 + 1, 3, footer.CHUNK]
    return {f"ü{place}": torch.randn(size) for place, size in enumerate(sizes)}


def records(stream):
    """torch's last record is an id for its usage logs, which no reader needs."""
    infos = zipfile.ZipFile(stream).infolist()
    return [[getattr(each, field) for field in FIELDS] for each in infos if "serialization_id" not in each.filename]


def test_every_record_is_as_torch_writes_it():
    content, ours, torchs = tensors(), io.BytesIO(), io.BytesIO()
    serialize(ours, "a.ckpt", content, {})
    torch.save(content, torchs, quick_pickle)
    end = zipfile.ZipFile(ours).start_dir
    assert records(ours) == records(torchs)
    assert ours.getvalue()[:end] == torchs.getvalue()[:end]
    assert zipfile.ZipFile(ours).testzip() is None
    footer.check(ours, lambda size: None)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="It has one alignment.")
def test_the_users_alignment_holds_and_torch_can_work_out_the_offsets():
    from torch.utils.serialization import config

    with config.patch({"save.storage_alignment": 4096, "load.calculate_storage_offsets": True}):
        with open("a.ckpt", "wb") as stream:
            serialize(stream, "a.ckpt", tensors(), {})
        loaded = torch.load("a.ckpt", mmap=True)
    torch.testing.assert_close(loaded, tensors(), rtol=0, atol=0)
    assert {each.data_ptr() % 4096 for each in loaded.values() if each.numel()} == {0}


def test_torch_loads_more_records_than_a_plain_zip_holds():
    content = [torch.full((1,), place) for place in range(66_000)]
    with open("a.ckpt", "wb") as stream:
        serialize(stream, "a.ckpt", content, {})
    assert torch.cat(torch.load("a.ckpt", weights_only=False)).tolist() == list(range(66_000))


class WithHoles:
    """A file that takes no room for long runs of zeros."""

    def __init__(self, stream):
        self.stream, self.flush = stream, stream.flush

    def write(self, data):
        if len(data) >= footer.CHUNK:
            self.stream.seek(len(data), io.SEEK_CUR)
        else:
            self.stream.write(data)
        return len(data)


def test_a_record_of_over_4_gb_and_those_behind_it():
    zeros = torch.frombuffer(mmap.mmap(-1, 2**32 + 64, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    content = {"before": torch.arange(3), "large": zeros, "empty": torch.ones(0), "behind": torch.arange(5)}
    with open("ours", "w+b") as ours, open("torchs", "w+b") as torchs:
        serialize(WithHoles(ours), "a.ckpt", content, {})
        torch.save(content, WithHoles(torchs), quick_pickle)
        assert records(ours) == records(torchs)
        assert zipfile.ZipFile(ours).read("archive/data/3") == content["behind"].numpy().tobytes()
    loaded = torch.load("ours", mmap=True)
    assert loaded["behind"].tolist() == [0, 1, 2, 3, 4]
    assert loaded["large"].shape == zeros.shape
