"""The Trainer's loaders, and its iterator over the train loaders, which has no public API."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.compat import require
from lightning_ckpt_hooks.bridge.progress import evaluation_loop
from lightning_ckpt_hooks.formats.upgrade import is_unknown


class Loaders:
    def __init__(self, trainer: Trainer) -> None:
        self._fit_loop: Any = trainer.fit_loop
        self._eval_loop = evaluation_loop(trainer)
        require(self._fit_loop, "_combined_loader _data_fetcher")
        require(self._eval_loop, "_combined_loader")
        self._stand_ins: Callable[[list[Any]], list[Any]] = list
        self._real: list[Any] = []
        self._shown: list[Any] = []

    @property
    def train(self) -> list[Any]:
        return _flattened(self._fit_loop)

    @property
    def evaluation(self) -> list[Any]:
        return _flattened(self._eval_loop)

    @property
    def evaluation_passes(self) -> int:
        """How many loaders are evaluated one after the other."""
        require(self._eval_loop, "_is_sequential")
        return len(self.evaluation) if self._eval_loop._is_sequential else 1

    def evaluates_all_of(self, index: int) -> bool:
        """False where `limit_val_batches` or the like ends an evaluation loader early."""
        return bool(self._eval_loop.max_batches[index] >= (sized_len(self.evaluation[index]) or math.inf))

    @contextmanager
    def evaluating_with(self, stand_ins: list[Any]) -> Iterator[None]:
        """An iterator that Lightning makes in the block gets these in the place of the evaluation loaders."""
        combined = self._eval_loop._combined_loader
        require(combined, "_flattened")
        real, combined._flattened = combined._flattened, stand_ins
        try:
            yield
        finally:
            combined._flattened = real

    def train_with(self, stand_ins: Callable[[list[Any]], list[Any]]) -> None:
        """`stand_ins` gives what Lightning iterates in the place of the train loaders."""
        self._stand_ins = stand_ins

    def show_stand_ins(self) -> None:
        combined = self._fit_loop._combined_loader
        require(combined, "_flattened _iterator")  # The public setter would change the user's `iterables` too.
        self._real = combined._flattened
        self._shown = combined._flattened = self._stand_ins(self._real)

    def hide_stand_ins(self) -> None:
        combined = self._fit_loop._combined_loader
        if combined is not None and combined._flattened is self._shown:
            combined._flattened = self._real

    @contextmanager
    def making_iterator(self) -> Iterator[None]:
        """Only Lightning's iterator gets the stand-ins. All other code sees the user's loaders."""
        self.show_stand_ins()
        try:
            yield
        finally:
            self.hide_stand_ins()

    def make_train_iterator(self, *, stop_workers: bool = False) -> None:
        with self.making_iterator():
            if stop_workers:
                self._fit_loop._combined_loader.reset()
            iter(self._fit_loop._data_fetcher)

    @property
    def reads_ahead(self) -> bool:
        """Without a length, Lightning reads one batch ahead."""
        fetcher = self._fit_loop._data_fetcher
        return fetcher.length is None and hasattr(fetcher, "batches")

    def iterator_state(self) -> dict[str, Any]:
        fields = vars(self._fit_loop._combined_loader._iterator)
        own = {name: copy.copy(fields[name]) for name in ("_idx", "_consumed") if name in fields}
        fetcher = self._fit_loop._data_fetcher
        return {"iterator": own, "fetched": fetcher.fetched, "length": fetcher.length}

    def iterator_state_after(self, batches: int) -> dict[str, Any]:
        return {"iterator": {"_idx": batches}, "fetched": batches, "length": self._fit_loop._data_fetcher.length}

    def restore_iterator(self, state: dict[str, Any]) -> None:
        iterator, fetcher = self._fit_loop._combined_loader._iterator, self._fit_loop._data_fetcher
        require(iterator, "_idx")  # Only some kinds of iterator have `_consumed`.
        vars(iterator).update(copy.deepcopy(state["iterator"]))
        fetcher.fetched, fetcher.done = state["fetched"], False
        if not is_unknown(state["length"]):
            fetcher.length = state["length"]

    @property
    def limits(self) -> list[float]:
        """The most batches that an epoch takes from each train loader. They are set when the loaders are made."""
        return list(self._fit_loop._combined_loader.limits)

    def set_epoch_length(self, batches: int, limits: list[float]) -> None:
        trainer = self._fit_loop.trainer
        self._fit_loop.max_batches, self._fit_loop._combined_loader.limits = batches, limits
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))

    @property
    def given(self) -> Any:
        """The train loaders that were passed to `fit`, or else the datamodule or the module that will make them."""
        require(self._fit_loop, "_data_source.instance")
        return self._fit_loop._data_source.instance

    @property
    def train_hook(self) -> Any:
        """The `train_dataloader` method that gives the loaders, unless they were passed to `fit`."""
        owner, trainer = self.given, self._fit_loop.trainer
        is_hook = owner is not None and (owner is trainer.datamodule or owner is trainer.lightning_module)
        return owner.train_dataloader if is_hook else None

    def read_ahead(self) -> None:
        """The fetcher's own `__next__` would hand the batch out, and not keep it."""
        fetcher = self._fit_loop._data_fetcher
        try:
            fetcher.batches.append(next(fetcher.iterator))
        except StopIteration:
            return
        fetcher.fetched += 1


def _flattened(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)
