"""Follow Lightning's train iterator through an epoch, and take a new one to the same point."""

import copy
from typing import Any

from torch.utils.data import IterableDataset

from lightning_ckpt_hooks.bridge import random_state
from lightning_ckpt_hooks.bridge.cursor import Cursor
from lightning_ckpt_hooks.bridge.position import AFTER_EPOCH
from lightning_ckpt_hooks.bridge.random_state import RandomState
from lightning_ckpt_hooks.bridge.run import Fit


class TrainData:
    def __init__(self, fit: Fit, *, replay: bool) -> None:
        self.cursors: list[Cursor] = []
        self.parked = False
        """A resume is coming, so Lightning's first iterator must load nothing."""
        self.built = ""
        """The random state in which the loaders were made."""
        self._fit, self._trainer, self._replay = fit, fit.trainer, replay
        self._fit_loop = fit.trainer.fit_loop
        self._loop = self._fit_loop.epoch_loop
        self._before_fetch: dict[str, Any] = {}
        fit.patches.around(self._fit_loop, "setup_data", self._setup_data)
        fit.patches.around(self._fit_loop, "_load_combined_loader_states", self._make_cursors)
        fit.patches.around(fit.loaders, "remake_train_iterator", self.with_cursors)
        fit.patches.before(self._loop, "advance", self._before_batch)

    def _setup_data(self, original: Any) -> None:
        # `train_dataloader()` may draw its data, so a resumed run calls it in the same random state.
        random, cursors = RandomState(self._trainer.strategy.root_device), self.cursors
        if self.parked and self.built:
            random.set(random_state.decode(self.built))
        before = random.get()
        try:
            original()
        finally:
            self._hide_cursors()
        if self.cursors is not cursors:
            self.built = random_state.encode(before)

    def _make_cursors(self, original: Any) -> None:
        original()
        device = self._trainer.strategy.root_device
        self._loaders = self._fit_loop._combined_loader._flattened
        self.cursors = [Cursor(loader, device, parked=self.parked) for loader in self._loaders]
        self._fit_loop._combined_loader._flattened = self.cursors

    def _hide_cursors(self) -> None:
        combined = self._fit_loop._combined_loader
        if combined is not None and combined._flattened is self.cursors:
            combined._flattened = self._loaders

    def with_cursors(self, action: Any, *args: Any) -> None:
        """Lightning's iterator gets the cursors. All other code sees the user's loaders."""
        combined = self._fit_loop._combined_loader
        if [id(cursor.loader) for cursor in self.cursors] != list(map(id, combined._flattened)):
            self._make_cursors(lambda: None)  # The Tuner has made the loaders anew.
        combined._flattened = self.cursors
        try:
            action(*args)
        finally:
            self._hide_cursors()

    def _prefetches(self) -> bool:
        """Without a length, Lightning reads one batch ahead."""
        fetcher = self._fit_loop._data_fetcher
        return fetcher.length is None and hasattr(fetcher, "batches")

    def _mark_data(self, random: Any = None) -> dict[str, Any]:
        fetcher = self._fit_loop._data_fetcher
        iterator = self._fit_loop._combined_loader._iterator
        place = {name: copy.copy(vars(iterator)[name]) for name in ("_idx", "_consumed") if name in vars(iterator)}
        cursors = [cursor.mark() for cursor in self.cursors]
        return {"cursors": cursors, "iterator": place, "fetched": fetcher.fetched, "random": random}

    def shape(self) -> dict[str, list[Any]]:
        """What the position in the data depends on, for each loader."""
        shapes = [_shape_of(each) for each in self._fit.loaders.train]
        return {what: [each[what] for each in shapes] for what in _shape_of(None)}

    def _before_batch(self) -> None:
        if self._prefetches():
            self._before_fetch = self._mark_data(self._random.get())

    def start_epoch(self, start: Any, fetcher: Any) -> None:
        self.with_cursors(start, fetcher)
        self._random = self.random_state()

    def random_state(self) -> RandomState:
        loaders = self._fit.loaders
        return RandomState(self._trainer.strategy.root_device, loaders.train + loaders.validation)

    def mark(self, *, over: bool) -> dict[str, Any]:
        """`over` says that the epoch has no batch left."""
        return self._before_fetch if self._prefetches() and not over else self._mark_data()

    def restore(self, saved: dict[str, Any], own: dict[str, Any], *, moved: bool) -> None:
        self.parked = False
        data, fetcher = own["data"], self._fit_loop._data_fetcher
        marks = [{**each, "start": random_state.decode(each["start"])} for each in data["cursors"]]
        marks = [marks[min(index, len(marks) - 1)] for index in range(len(self.cursors))]
        if moved:
            data, marks = self._rescaled(saved, data, marks, over=own["data_over"])
        if own["data_over"]:
            for index, (cursor, mark) in enumerate(zip(self.cursors, marks, strict=True)):
                cursor.go_to_epoch_start(mark, warm=any(own["warm"][index : index + 1]))
            return
        for cursor, mark in zip(self.cursors, marks, strict=True):
            cursor.go_to(mark, replay=self._replay, show_progress=self._fit.ranks.is_global_zero)
        vars(self._fit_loop._combined_loader._iterator).update(copy.deepcopy(data["iterator"]))
        fetcher.fetched, fetcher.done = data["fetched"], False
        if self._prefetches():
            if (random := random_state.decode(data["random"])) is not None:
                self._random.set(random)
            self._before_fetch = self._mark_data(self._random.get())
            # The batch that Lightning had read ahead. Its `__next__` would hand that out, not keep it.
            for batch in _take_one(fetcher.iterator):
                fetcher.batches.append(batch)
                fetcher.fetched += 1

    def _rescaled(
        self, saved: dict[str, Any], data: dict[str, Any], marks: list[dict[str, Any]], *, over: bool
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The same share of the epoch, in the batches that it has now."""
        progress, batches = self._loop.batch_progress, self._trainer.num_training_batches
        done = progress.current.ready
        if saved["phase"] not in AFTER_EPOCH and float("inf") not in (batches, saved["batches"]):
            done = done * batches // saved["batches"]
            done -= 0 if over else done % self._trainer.accumulate_grad_batches
            progress.current.load_state_dict(dict.fromkeys(progress.current.state_dict(), done))
        rescaled = []
        for cursor, mark in zip(self.cursors, marks, strict=True):
            start = {"at_first": mark["start"]["at_iter"], **mark["start"]}
            count = done % (_length(cursor) or done + 1)
            rescaled.append({"start": start, "count": count, "exhausted": False, "own": None})
        return {**data, "iterator": {"_idx": done}, "fetched": done}, rescaled


def _shape_of(loader: Any) -> dict[str, int | None]:
    batcher = loader if getattr(loader, "batch_sampler", None) is None else loader.batch_sampler
    size, dataset = getattr(batcher, "batch_size", None), getattr(loader, "dataset", loader)
    return {
        "batch size": size if isinstance(size, int) else None,
        "data length": _length(dataset),
        "number of stream workers": getattr(loader, "num_workers", None)
        if isinstance(dataset, IterableDataset)
        else None,
    }


def _take_one(iterator: Any) -> list[Any]:
    try:
        return [next(iterator)]
    except StopIteration:
        return []


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
