"""What it costs to write a file in the foreground, and what leaving frozen weights out saves."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import lightning.pytorch as L

from benchmarks.report import Figure, ms
from benchmarks.saves import ours, run, warm
from benchmarks.workload import Transformer
from tests.kit import trainer

MEMORY_DISK = "/dev/shm" if os.path.isdir("/dev/shm") else None


class InTurns(L.Callback):
    """Times each step's save, and then a raw write of the file's bytes. Each frees the file before it."""

    def __init__(self, folder):
        self.folder, self.content, self.saves, self.raw = Path(folder), b"", [], []

    def warm_pages(self):
        """A virtual machine hands free memory back to its host, and whoever comes next would pay for that."""
        cores = os.sched_getaffinity(0)
        for core in sorted(cores)[:2]:  # Each keeps its own list of free pages.
            os.sched_setaffinity(0, {core})
            (self.folder / "scratch").write_bytes(self.content)
            (self.folder / "scratch").unlink()
        os.sched_setaffinity(0, cores)

    def on_train_batch_end(self, *args):
        self.warm_pages()
        self.start = time.perf_counter()

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step:
            self.saves.append(time.perf_counter() - self.start)
            self.content = self.content or (self.folder / "last.ckpt").read_bytes()
            self.warm_pages()
            start = time.perf_counter()
            (self.folder / "raw").write_bytes(self.content)
            (self.folder / "raw").replace(self.folder / "done")
            self.raw.append(time.perf_counter() - start)


def foreground(model, **options):
    """The time of a save to a memory-backed disk, that of a raw write of its bytes, and their number."""
    with tempfile.TemporaryDirectory(dir=MEMORY_DISK) as folder:
        turns, (savers, _) = InTurns(folder), ours(background=False, **options)(folder, 1)
        trainer(turns, *savers, max_steps=14).fit(model, range(99))
    return median(turns.saves[2:]), median(turns.raw[2:]), len(turns.content)


def figures(device):
    saved, raw, _ = foreground(Transformer())
    yield Figure("Foreground save to a memory-backed disk / raw write", saved / raw, f"{ms(saved)} / {ms(raw)}", 1.3)

    model = Transformer().requires_grad_(False)
    for layer in model.layers[-1].self_attn.out_proj, *(each.norm1 for each in model.layers):
        layer.requires_grad_(True)
    for name, each in model.named_parameters():
        each.requires_grad |= name.endswith("bias")
    share = sum(e.numel() for e in model.parameters() if e.requires_grad) / sum(e.numel() for e in model.parameters())
    slim, _, slim_size = foreground(model, save_frozen=False)
    whole, _, size = foreground(model)
    yield Figure(f"save_frozen=False, {share:.1%} trainable: size / whole", slim_size / size, f"{slim_size:,} bytes")
    yield Figure("The same: time of a foreground save / whole", slim / whole, f"{ms(slim)} / {ms(whole)}")
    slim, whole = (warm(run(ours(save_frozen=each), model, "cpu", every=6)) for each in (False, True))
    yield Figure("The same: lost to a background save / whole", slim / whole, f"{ms(slim)} / {ms(whole)}")
