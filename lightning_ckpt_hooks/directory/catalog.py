"""Which checkpoint of a folder has come furthest, and which the best."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from lightning_ckpt_hooks.credentials import clearing_secrets
from lightning_ckpt_hooks.directory.lineage import age, standing_among
from lightning_ckpt_hooks.directory.measures import leading
from lightning_ckpt_hooks.directory.scanning import is_foreign, scan
from lightning_ckpt_hooks.directory.series import rank
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.filesystems.locate import store_at
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats.examine import verify
from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.metadata import LAST, FileMetadata, Measure
from lightning_ckpt_hooks.messages import did_you_mean, listed, warn

Located = tuple[Store, FileMetadata]
Verify = Callable[[Store, FileMetadata], object]
"""Raises Damaged unless the file is intact."""


def checkpoints(entries: Iterable[FileMetadata]) -> list[FileMetadata]:
    """The checkpoints, with `last.ckpt` only where no other file holds its step."""
    found = [entry for entry in entries if entry.is_checkpoint]
    named = {(entry.order, entry.step) for entry in found if entry.name != LAST}
    return [entry for entry in found if entry.name != LAST or (entry.order, entry.step) not in named]


@dataclass(frozen=True)
class Choice:
    """The outcome of a search for an intact file."""

    found: Located | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    """The damaged files that were passed over: path, and what is wrong."""
    diverged: list[Located] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    unranked: list[str] = field(default_factory=list)
    """Files with a better score than the one that was found, which was measured in another way."""

    @property
    def path(self) -> str | None:
        return self.found[0].path(self.found[1].name) if self.found else None

    def passed_over(self, located: Iterable[Located]) -> dict[str, str]:
        """Those of `located` that are newer than the file that was found, each with the reason."""
        reasons = {path: f"damaged: {fault}" for path, fault in self.skipped.items()}
        reasons |= {store.path(entry.name): "diverged" for store, entry in self.diverged}
        reasons |= dict.fromkeys(self.foreign, "no checkpoint")
        for store, entry in located:
            if not (self.found and entry.is_checkpoint and entry.order >= self.found[1].order):
                continue
            if entry.guest and entry.order > self.found[1].order:
                reasons.setdefault(store.path(entry.name), "no saver has put it there")
            elif entry.step > self.found[1].step and not entry.resumable:
                reasons.setdefault(store.path(entry.name), "it lacks the optimizer state or the training weights")
        return reasons

    def warn(self) -> None:
        for path, reason in self.skipped.items():
            warn(f"Skipped the damaged checkpoint {path}: {reason}. It is kept. Using {self.path}.")
        if self.foreign:
            warn(f"Skipped {listed(self.foreign)}, which cannot be read as Lightning checkpoints.")
        if self.found and self.found[1].guest:
            warn(f"Using {self.path}, which no saver has put there, since the folder has no other that would do.")
        if self.unranked:
            warn(
                f"Using {self.path}. {listed(self.unranked, limit=3)} has a better score, but from other data or "
                "another limit on the batches, so the two are not compared."
            )
        if self.diverged:
            paths = listed((store.path(entry.name) for store, entry in self.diverged), limit=3)
            using = f"Using {self.path}" if self.found else "There is no earlier checkpoint"
            warn(f"Skipped {paths}, which had diverged: {self.diverged[0][1].diverged!r} is not finite. {using}.")


def first_intact(candidates: Iterable[Located], verifier: Verify = verify) -> Choice:
    """Verify the candidates in turn. It is an error if there are some, and all are damaged."""
    skipped: dict[str, str] = {}
    diverged, foreign = [], []
    for store, entry in candidates:
        if entry.diverged:
            diverged.append((store, entry))
            continue
        if is_foreign(store, entry):
            foreign.append(store.path(entry.name))
            continue
        try:
            retrying(store, partial(verifier, store, entry))
            if entry.step < 0:
                raise Damaged("it cannot be read as a Lightning checkpoint")
        except Damaged as error:
            skipped[store.path(entry.name)] = str(error)
        except Exception as error:
            raise with_context(error, f"Cannot read {store.path(entry.name)}") from error
        else:
            return Choice((store, entry), skipped, diverged, foreign)
    if skipped:
        faults = "".join(f"\n  {path}: {reason}" for path, reason in skipped.items())
        raise RuntimeError(
            f"Every checkpoint that could be loaded is damaged:{faults}\n"
            "Restore a copy, or move these files away to start afresh."
        )
    return Choice(None, skipped, diverged, foreign)


def furthest_first(located: Iterable[Located], *, resumable: bool) -> list[Located]:
    """Files too damaged to tell their step come first: any of them may have been the furthest."""
    usable = [
        (store, entry)
        for store, entry in located
        if entry.is_checkpoint and (entry.resumable or not resumable or entry.step < 0)
    ]
    standing = standing_among(entry for _, entry in usable)
    return sorted(usable, key=lambda each: (each[1].step < 0, standing(each[1])), reverse=True)


def scored_files(
    entries: Iterable[FileMetadata], run: str | None = None, monitor: str | None = None
) -> list[FileMetadata]:
    """The checkpoints that have a score, of one run: `run`, or else the furthest that has any."""
    usable = [entry for entry in entries if entry.is_checkpoint and not entry.diverged and run in (None, entry.run)]
    scored = [entry for entry in usable if entry.score is not None and monitor in (None, entry.monitor)]
    scored = [entry for entry in scored if not entry.guest] or scored
    runs = {entry.run for entry in scored}
    furthest = max((entry for entry in usable if entry.run in runs), key=standing_among(usable), default=None)
    return [entry for entry in scored if furthest and entry.run == furthest.run]


def best_first(
    entries: Iterable[FileMetadata], monitor: str | None = None, run: str | None = None, measure: Measure | None = None
) -> list[FileMetadata]:
    """One ranking of `scored_files`: that by `measure` if there is one, or else the leading one."""
    if not (scored := scored_files(entries, run, monitor)):
        return []
    if len(monitors := sorted({str(entry.monitor) for entry in scored})) > 1:
        raise ValueError(f"These checkpoints are ranked by {listed(monitors)}. Choose one with `monitor`.")
    mode = max(scored, key=age).mode
    scored = [entry for entry in scored if entry.mode == mode]
    measure = measure if any(entry.measure == measure for entry in scored) else leading(scored)
    return sorted((each for each in scored if each.measure == measure), key=lambda e: (rank(e), e.owner is None))


def require_monitor(entries: Iterable[FileMetadata], monitor: str | None, where: str) -> None:
    known = sorted({entry.monitor for entry in entries if entry.monitor and entry.is_checkpoint})
    if monitor is not None and known and monitor not in known:
        raise ValueError(
            f"No checkpoint in {where} is ranked by {monitor!r}. "
            f"They are ranked by {listed(known)}.{did_you_mean(monitor, known)}"
        )


def choose_best(
    located: list[Located],
    monitor: str | None,
    run: str | None = None,
    verifier: Verify = verify,
    measure: Measure | None = None,
) -> Choice:
    """The best intact file. Of two copies of a file, the one listed first wins."""
    stores, entries = {id(entry): store for store, entry in located}, [entry for _, entry in located]
    unknown = [entry for entry in checkpoints(entries) if entry.step < 0]
    ranked = best_first(entries, monitor, run, measure)
    choice = first_intact(((stores[id(entry)], entry) for entry in unknown + ranked), verifier)
    if not choice.found or measure == (best := choice.found[1]).measure:
        return choice
    rivals = (
        e for e in scored_files(entries, best.run, best.monitor) if e.mode == best.mode and e.measure != best.measure
    )
    return replace(choice, unranked=sorted({each.name for each in rivals if rank(each) < rank(best)}))


@dataclass(frozen=True)
class CheckpointInfo:
    """One checkpoint in a folder. `epoch` and `step` are None if the file is too damaged to tell."""

    path: str
    epoch: int | None
    step: int | None
    monitor: str | None
    score: float | None
    size: int
    resumable: bool

    def __fspath__(self) -> str:
        return self.path

    @classmethod
    def of(cls, store: Store, entry: FileMetadata) -> "CheckpointInfo":
        epoch, step = (entry.epoch, entry.step) if entry.step >= 0 else (None, None)
        resumable = entry.resumable and entry.is_good
        return cls(store.path(entry.name), epoch, step, entry.monitor, entry.score, entry.size, resumable)


@clearing_secrets()
def list_checkpoints(dirpath: str | os.PathLike[str]) -> list[CheckpointInfo]:
    """The checkpoints in a folder, oldest first. Their checksums are not read.

    Each has `path`, `epoch`, `step`, `monitor`, `score`, `size` and `resumable`. Stock Lightning's files have no score.

    >>> list_checkpoints("no/such/folder")
    []
    """
    store = store_at(dirpath)
    return [CheckpointInfo.of(store, entry) for entry in checkpoints(scan(store).values())]


@clearing_secrets()
def latest_checkpoint(dirpath: str | os.PathLike[str]) -> str | None:
    """The path of the furthest checkpoint that is intact and can be resumed, or None if there is none.

    A damaged or diverged file is skipped with a warning. If all are damaged, that is a RuntimeError.
    """
    store = store_at(dirpath)
    choice = first_intact(furthest_first(((store, e) for e in scan(store).values()), resumable=True))
    choice.warn()
    return choice.path


@clearing_secrets()
def best_checkpoint(dirpath: str | os.PathLike[str], monitor: str | None = None) -> str | None:
    """The path of the best intact checkpoint of the folder's latest scored run, or None if there is none.

    `monitor` is needed only where that run ranked files by several metrics.
    """
    store = store_at(dirpath)
    entries = scan(store).values()
    require_monitor(entries, monitor, store.url)
    choice = choose_best([(store, entry) for entry in entries], monitor)
    choice.warn()
    return choice.path
