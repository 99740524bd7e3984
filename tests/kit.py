"""A tiny model and the few verbs that most tests need."""

import os
import warnings
from contextlib import contextmanager
from pathlib import Path

import lightning
import lightning.pytorch as L
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader

ROOT = Path(__file__).parent.parent
OWN_FILES = [".ckpt-hooks.jsonl", ".ckpt-hooks.status"]
LIGHTNING = tuple(map(int, lightning.__version__.split(".")[:2]))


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


def contents(folder="ckpts"):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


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
    """The messages of the warnings that this package gave in the block."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield messages
        finally:
            messages += [
                str(each.message) for each in caught if f"{os.sep}lightning_ckpt_hooks{os.sep}" in each.filename
            ]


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
