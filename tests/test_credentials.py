"""The secrets of a URL are in no file, log, warning or error."""

import logging
import traceback
import warnings
from pathlib import Path

import pytest

from lightning_ckpt_hooks import (
    BestCheckpoint,
    CheckpointLoader,
    CheckpointMirror,
    IntervalCheckpoint,
    latest_checkpoint,
)
from lightning_ckpt_hooks.cli import main
from lightning_ckpt_hooks.credentials import clear_secrets, without_secrets
from tests.kit import Model, fit, flip_bit
from tests.servers import PASSWORD


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:pw@host:22/a@b has failed", "sftp://me:***@host:22/a@b has failed"),
        ("'ftp://me:p@s:s@host/a', 'smb://you:a b@host'", "'ftp://me:***@host/a', 'smb://you:***@host'"),
        (
            "sftp://me@corp.example:pw@host/a, sftp://me@host:22/b@c",
            "sftp://me@corp.example:***@host/a, sftp://me@host:22/b@c",
        ),
        ("s3://KEY:se/cret@bucket/a", "s3://KEY:***@bucket/a"),
        ("simplecache::sftp://me:1234@host/a", "simplecache::sftp://me:***@host/a"),
        ("https://token@host/a", "https://***@host/a"),
        (
            "https://h/a?X-Amz-Credential=a%2F&X-Amz-Signature=f0 is",
            "https://h/a?X-Amz-Credential=***&X-Amz-Signature=*** is",
        ),
        ("az://c/a?sv=2024&sig=ab", "az://c/a?sv=2024&sig=***"),
        *((each, each) for each in ("abfs://c@a.dfs/x", "sftp://host:22/acc@5.ckpt", "memory://a?b", "file://C:/a@b")),
    ],
)
def test_what_is_hidden(text, shown):
    assert without_secrets(text) == shown


class Keeps(Model):
    def __init__(self, callbacks):
        super().__init__([1, 3, 2])
        self.save_hyperparameters(logger=False)


@pytest.mark.parametrize("role", ["dirpath", "mirror"])
def test_a_password_is_nowhere(sftp, role, tmp_path, capfd, caplog):
    caplog.set_level(logging.INFO, "lightning.pytorch.utilities.rank_zero")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addHandler(caplog.handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for epochs, ckpt_path in (1, None), (2, "last"), (3, "last"), (1, None):
            folder = sftp if role == "dirpath" else f"disk-{epochs}"
            best = BestCheckpoint(folder, monitor="score", mode="max", verbose=True)
            savers = [best, IntervalCheckpoint(folder, verbose=True), *[CheckpointMirror(sftp)] * (role == "mirror")]
            fit(*savers, model=Keeps(savers), max_epochs=epochs, ckpt_path=ckpt_path)
            best.to_yaml()
        assert (PASSWORD in best.best_model_path) == (role == "dirpath")
        flip_bit("ckpts/epoch=1-step=8.ckpt")
        for command in ["status"], ["status", "--json"], ["ls", "--json"], ["verify"], ["stop"]:
            main([command[0], folder, *command[1:]])
        assert main(["export", sftp, "out.pt"]) == 0
    logging.getLogger("lightning.pytorch.utilities.rank_zero").removeHandler(caplog.handler)
    said = "".join([*capfd.readouterr(), caplog.text, *(str(each.message) for each in caught)])
    assert (PASSWORD in said, "Restoring states from the checkpoint path at sftp://test:***@" in said) == (False, True)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "fail",
    [
        lambda url: fit(IntervalCheckpoint(f"{url}/file/in"), max_epochs=1),
        lambda url: fit(IntervalCheckpoint("own"), CheckpointMirror(f"{url}/file/in"), max_epochs=1),
        lambda url: fit(IntervalCheckpoint(url), CheckpointMirror(url), max_epochs=1),
        lambda url: fit(IntervalCheckpoint("own"), max_epochs=1, ckpt_path=f"{url}/last.ckpt"),
        lambda url: fit(CheckpointLoader(f"{url}/none.ckpt"), max_epochs=1),
        lambda url: fit(IntervalCheckpoint(url.replace(PASSWORD, f"{PASSWORD}/")), max_epochs=1),
        latest_checkpoint,
    ],
)
def test_nor_is_it_in_an_error(sftp, fail):
    Path("ckpts").mkdir()
    Path("ckpts/file").touch()
    Path("ckpts/last.ckpt").write_bytes(b"PK")
    with pytest.raises((OSError, RuntimeError, ValueError), match=r"sftp://test:\*\*\*@") as caught:
        fail(sftp)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_cause_that_cannot_be_rewritten_is_dropped():
    class Stubborn(Exception):
        def __str__(self):
            return "403 for https://host/a?sig=abc"

    error = FileNotFoundError(2, "No such file", "https://host/a?sig=abc")
    error.__cause__ = Stubborn()
    clear_secrets(error)
    assert traceback.format_exception(error) == [
        "FileNotFoundError: [Errno 2] No such file: 'https://host/a?sig=***'\n"
    ]
