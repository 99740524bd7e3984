"""A tiny model and the few verbs that most tests need."""

import io
import os
import pickle
import signal
import warnings
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

import lightning
import lightning.pytorch as L
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader

ROOT = Path(__file__).parent.parent
STATUS_FILE = ".ckpt-hooks.status"
OWN_FILES = [".ckpt-hooks.jsonl", STATUS_FILE]
LIGHTNING = tuple(map(int, lightning.__version__.split(".")[:2]))


def _loads_legacy_files():
    torch.save({}, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    with suppress(pickle.UnpicklingError):
        return torch.load(io.BytesIO(stream.getvalue()), weights_only=True) == {}
    return False


SAFE_FOR_LEGACY = _loads_legacy_files()
"""Whether `weights_only=True` takes torch's legacy format. Its newest releases do not."""
EVERY_CASE = bool(os.environ.get("EVERY_CASE"))
"""`make test-trials` sets it. Without it, a test takes one of each kind where it has many cases."""


class Counting:
    """Its weight `count` goes up by one with each optimizer step, so a file tells which step it holds."""

    def __init__(self, scores=(), name="score", ballast=0):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(()))
        self.part = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False)
        self.register_buffer("ballast", torch.ones(ballast))
        self.scores, self.name = list(scores), name

    def training_step(self, batch, batch_idx):
        return -self.count

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if self.scores:
            self.log(self.name, float(self.scores[self.current_epoch]), batch_size=1)

    def test_step(self, batch, batch_idx):
        self.log("count", self.count.item(), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD([self.count], lr=1.0)


class Model(Counting, L.LightningModule):
    pass


def batches(count, size=1):
    return DataLoader(torch.zeros(count * size, 2), batch_size=size)


class Rising(Model):
    def training_step(self, batch, batch_idx):
        self.log("score", float(self.global_step))
        return -self.count


def trainer(*callbacks, package=L, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "devices": int(os.environ.get("RANKS", 1)),
        "strategy": "ddp" if "RANKS" in os.environ else "auto",
    }
    if not any(isinstance(each, L.callbacks.Checkpoint | package.callbacks.Checkpoint) for each in callbacks):
        defaults["enable_checkpointing"] = False
    return package.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def fit(*callbacks, model=None, train=4, val=None, ckpt_path=None, **options):
    """`train` and `val` are loaders, or numbers of batches. A model with scores is validated."""
    model = Model() if model is None else model
    if val is None and getattr(model, "scores", None):
        val = 1
        options.setdefault("max_epochs", len(model.scores))
    train, val = (batches(each) if isinstance(each, int) else each for each in (train, val))
    made = trainer(*callbacks, **options)
    made.fit(model, train, val, ckpt_path=ckpt_path)
    return made


def names(folder="ckpts"):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def load(path):
    return torch.load(os.fspath(path), weights_only=True)


def count_in(path):
    return load(path)["state_dict"]["count"].item()


def contents(folder="ckpts", is_live=False):
    """A live run may write its status at any time, so that is left out."""
    paths = [path for path in Path(folder).iterdir() if not (is_live and STATUS_FILE in path.name)]
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def resume_points(files, kind=lambda file: None):
    """The epochs take turns, so that each place in an epoch is resumed from, and so are each epoch's end and kinds."""
    epochs, chosen = [list(group) for _, group in groupby(files, lambda file: file.epoch)], []
    for number, epoch in enumerate(epochs):
        # A place that a shorter epoch lacks is the turn of the next one that has it.
        turns = [[n for n, each in enumerate(epochs) if len(each) > place] for place in range(len(epoch))]
        own = [file for place, file in enumerate(epoch) if turns[place][place % len(turns[place])] == number]
        last_of_each_kind = {kind(file): file for file in [*epoch, *own, epoch[-1]]}
        chosen += [file for file in epoch if EVERY_CASE or file in own or file in last_of_each_kind.values()]
    return chosen


def flip_bit(path, offset=None, bit=0):
    with open(path, "r+b") as stream:
        stream.seek(os.path.getsize(path) // 2 if offset is None else offset)
        byte = stream.read(1)[0]
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([byte ^ (1 << bit)]))


def truncate(path):
    os.truncate(path, os.path.getsize(path) // 2)


@contextmanager
def our_warnings():
    """The messages of the warnings that this package has given in the block so far."""
    messages = []

    def note(message, category, filename, *_):
        if f"{os.sep}lightning_ckpt_hooks{os.sep}" in filename:
            messages.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        yield messages


class Crash(Exception):
    pass


def at(hook, action, step=None, rank=None):
    """A callback that calls `action(trainer)` in a hook, at one step or at all."""

    def method(self, trainer, *args, **kwargs):
        if step in (None, trainer.global_step) and rank in (None, trainer.global_rank) and not trainer.sanity_checking:
            action(trainer)

    return type("At", (L.Callback,), {hook: method})()


def crash(trainer):
    raise Crash


def crash_after(step):
    return at("on_train_batch_start", crash, step)


def send(number=signal.SIGTERM):
    """An action that raises a signal at its first call only. A second, if it came late, would end the process."""
    left = [number]
    return lambda trainer: left and signal.raise_signal(left.pop())


def watch_ranks_closely():
    """Lightning's launcher looks for dead ranks every five seconds. Not for the process of pytest."""
    from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver

    _ChildProcessObserver.__init__.__defaults__ = (0.05,)


class ListLogger(Logger):
    name, version = "list", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def series(self, key):
        return [row[key] for _, row in self.rows if key in row]


@contextmanager
def counted_collectives():
    """Every collective that Python code starts in the block, by name."""
    import torch.distributed as dist

    calls, originals = [], {}
    for name in "all_reduce", "all_gather", "all_gather_object", "gather_object", "broadcast_object_list", "barrier":
        originals[name] = getattr(dist, name)
        setattr(dist, name, lambda *a, name=name, **k: calls.append(name) or originals[name](*a, **k))
    try:
        yield calls
    finally:
        for name, original in originals.items():
            setattr(dist, name, original)
