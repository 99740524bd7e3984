"""What all our callbacks in a Trainer share, for one call of `fit`, `validate`, `test` or `predict`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from typing import Any, TypeVar

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import OwnCallback
from lightning_ckpt_hooks.bridge.ckpt_path import take_load_request
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.loaders import Loaders
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.bridge.progress import Progress
from lightning_ckpt_hooks.bridge.seams import Seams
from lightning_ckpt_hooks.bridge.strategies import collective_timeout
from lightning_ckpt_hooks.distributed.ranks import Ranks, initialized
from lightning_ckpt_hooks.run.lazy_syncs import LazySyncs
from lightning_ckpt_hooks.run.state import Part, RunState

S = TypeVar("S")


def ranks_of(trainer: Trainer) -> Ranks:
    if trainer.world_size > 1 and not initialized():
        raise ValueError(f"{type(trainer.strategy).__name__} is not supported: it has no torch process group.")
    return Ranks(trainer.world_size, collective_timeout(trainer))


class Run(Transient):
    """Nothing is wrapped, and no process group is made, until a callback or a service asks for it."""

    def __init__(self, trainer: Trainer, stage: str, callbacks: Sequence[OwnCallback], earlier_id: str | None) -> None:
        self.trainer, self.stage, self.callbacks = trainer, stage, callbacks
        self.is_fit = stage == "fit"
        self.is_dev_run = bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
        self.writes = self.is_fit and not self.is_dev_run
        self.is_global_zero = trainer.is_global_zero
        self.is_first_fit = self.is_fit and trainer.global_step == 0
        """This Trainer has not trained before, so callbacks forget what they have from another."""
        self.load_request = take_load_request(trainer)
        self.state = RunState(None if self.is_first_fit else earlier_id)
        self.seams = Seams(trainer, stage, callbacks[0])
        self._services: dict[Any, Any] = {}
        self._closing = ExitStack()
        self.on_close(self.seams.remove)

    @cached_property
    def ranks(self) -> Ranks:
        """All ranks must first ask for this at the same point, which is best at set-up."""
        return ranks_of(self.trainer)

    @cached_property
    def progress(self) -> Progress:
        return Progress(self.trainer)

    @cached_property
    def loaders(self) -> Loaders:
        return Loaders(self.trainer)

    @cached_property
    def lazy_syncs(self) -> LazySyncs:
        return LazySyncs(self.trainer, self.ranks)

    def use(self, kind: Callable[["Run"], S]) -> S:
        """The one service of a kind, made at the first call."""
        if kind not in self._services:
            self._services[kind] = kind(self)
        service: S = self._services[kind]
        return service

    def find(self, kind: Callable[["Run"], S]) -> S | None:
        """A service, if something else uses it."""
        return self._services.get(kind)

    def on(self, event: Event, subscriber: Callable[..., Any], order: Order = Order.DECIDE) -> None:
        """Subscribe, and install the event's seam. Within one `order`, the first to subscribe is called first."""
        self.seams.subscribe(event, subscriber, order)

    def emit(self, event: Event, *args: Any) -> None:
        self.seams.emit(event, *args)

    def keep(self, kind: str, part: Part) -> None:
        """Keep state in every checkpoint. `kind` is stored, so it must stay the same from release to release."""
        self.state.add(kind, part)

    def capture_state(self, *, alone: bool) -> dict[str, Any]:
        """What a checkpoint holds under our key. All ranks call this together, unless it is `alone`."""
        with self.lazy_syncs.finished() if self.state.has_collectives and not alone else nullcontext():
            return self.state.capture(alone=alone)

    def restore_state(self, checkpoint: dict[str, Any], source: str) -> None:
        if self.state.restore(checkpoint, source):
            if self.is_global_zero:
                self.state.announce(checkpoint.get("global_step", checkpoint.get("last_iter")))
            self.emit(Event.STATE_LOADED, checkpoint)

    def on_close(self, action: Callable[[], object]) -> None:
        """The last to be added runs first. This follows an error on one rank too, so it must be no collective."""
        self._closing.callback(action)

    def close(self) -> None:
        self._closing.close()
