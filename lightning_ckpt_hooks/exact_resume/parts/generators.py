"""The random state of a rank."""

from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import Phase
from lightning_ckpt_hooks.exact_resume.part import ResumePart, SavedState, owners_of
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state import random_state
from lightning_ckpt_hooks.torch_state.random_state import HeldGenerators, RandomState


def random_state_of(run: Run, *, evaluation: bool = True) -> RandomState:
    """The global generators, and those of all loaders."""
    loaders = run.loaders.train + (run.loaders.evaluation if evaluation else [])
    return RandomState(run.trainer.strategy.root_device, loaders)


class Generators(ResumePart):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._before_validation: tuple[RandomState, dict[str, Any]] | None = None
        self._in_module: HeldGenerators | None = None
        run.on(Event.EPOCH_START, self._forget_places, Order.TRACK)
        run.on(Event.BEFORE_VALIDATION, self._start_validation, Order.TRACK)
        run.on(Event.VALIDATION_DONE, self._end_validation, Order.EXIT)

    def _forget_places(self) -> None:
        self._in_module = None

    def _held(self) -> HeldGenerators:
        """The generators in the module and the datamodule. Searching a large model is slow, so once per epoch."""
        if self._in_module is None:
            self._in_module = HeldGenerators(owners_of(self._run))
        return self._in_module

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        return {"random": random_state_of(self._run).get(), "module_random": self._held().get()}

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        return {name: random_state.encode(captured[name]) for name in ("random", "module_random")}

    def restore(self, saved: SavedState) -> None:
        if random_state.is_hidden_in_cudnn(self._run.trainer.lightning_module):
            saved.inexact("cuDNN keeps the random state of a recurrent layer's `dropout` to itself")
        random = random_state_of(self._run, evaluation=bool(saved.own["validation_warm"]))  # If built by the save.
        if saved.is_new_rank:
            return
        leave = saved.users_generators()
        self._held().set(random_state.decode(saved.own["module_random"]), leave)
        if not random.set(random_state.decode(saved.own["random"]), leave):
            saved.inexact("the loaders have other random generators than the saved run's")

    def _start_validation(self) -> None:
        # A validation that only the stop has forced must not change the random state saved at the epoch's end.
        if self._run.progress.last_batch and self._run.progress.validation_is_forced():
            random = random_state_of(self._run)
            self._before_validation = random, random.get()

    def _end_validation(self) -> None:
        if self._before_validation:
            (random, state), self._before_validation = self._before_validation, None
            random.set(state)
