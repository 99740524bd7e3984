"""The snapshots of one `fit`: buffers that are ready for the first, and copies that overlap with training."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_ckpt_hooks.bridge.callbacks import may_change_weights_in_dump
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import is_sharded, is_strategy
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.cost import SaveCost
from lightning_ckpt_hooks.saving.dumper import Dump
from lightning_ckpt_hooks.saving.expected_size import expected_size
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.savers.base import Saver
from lightning_ckpt_hooks.saving.validated.kept import KeptWeights
from lightning_ckpt_hooks.staging.collector import without_collections
from lightning_ckpt_hooks.staging.copies import Copies
from lightning_ckpt_hooks.staging.deferred import Deferred, Part
from lightning_ckpt_hooks.staging.optimizer_guard import Guard, can_be_guarded, unshared_state
from lightning_ckpt_hooks.staging.stager import SnapshotPart, Stager


class Snapshots:
    """It acts on rank 0 alone, unless the model is sharded."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._stager = Stager()
        self._savers: list[Saver] = []
        self._batches = 0
        self._beside_dump: ExitStack | None = None
        self._weights: tuple[dict[int, Any], Copies] | None = None
        """The copy of the weights that has begun in the dump, by the id of its source."""
        self._fence: Callable[[], None] | None = None
        self._next_look: int | None = 0
        """The batch after which to size the buffers again. None once a checkpoint has done so."""

    def prepare_for(self, saver: Saver) -> None:
        # FSDPStrategy's dump is a copy already.
        stages = is_strategy(self._trainer, "ModelParallelStrategy") or (
            self._run.is_global_zero and not is_sharded(self._trainer)
        )
        if stages and not self._savers:
            self._run.on(Event.BATCH_END, self._count_batch, Order.TRACK)
            self._run.on(Event.BATCH_DONE, self._size_buffers, Order.EXIT)  # After a save, which makes it needless.
            self._run.on(Event.STEP_BEGINS, self._begin_step, Order.TRACK)
            if not is_sharded(self._trainer):
                self._run.on(Event.DUMP_WEIGHTS, self._start_on_weights, Order.EXIT)
        self._savers.append(saver)

    def release(self) -> None:
        self._stager.release()
        self._fence = None

    def keep(self, weights: dict[str, Any], *, swapped: bool) -> KeptWeights:
        needs_frozen = any(saver.options.with_frozen for saver in self._savers)
        left_out = {} if needs_frozen else self._run.use(FrozenWeights).unchanged(weights, {})
        return KeptWeights(weights, self._stager, left_out, swapped=swapped)

    @contextmanager
    def taking(self, plan: SavePlan, kept: KeptWeights | None) -> Iterator[None]:
        """Around a save's dump and `stage`. Where it is safe, the weights are copied beside the rest of those."""
        with ExitStack() as stack:
            if plan.in_background:
                stack.enter_context(without_collections())
                is_whole = all(saver.options.with_frozen for saver, _ in plan.checkpoints)
                if is_whole and kept is None and not may_change_weights_in_dump(self._trainer):
                    self._beside_dump = stack
            try:
                yield
            finally:
                self._beside_dump = self._weights = None

    def stage(
        self, plan: SavePlan, dump: Dump, contents: list[Any], cost: SaveCost, copies_already: Iterable[Any] = ()
    ) -> tuple[list[Any], Callable[[], None]]:
        """Copies of `contents`, and a function to call before their tensors are read.

        Only optimizer state is deferred: any layer or hook may change a weight, and torch does not tell us before.
        This empties `contents`. What anything else still holds of them counts as shared, and is copied at once.
        """
        if any(saver.options.with_optimizer for saver, _ in plan.files):
            self._next_look = None
        may_defer = self._batches and not plan.is_last
        optimizers = list(filter(can_be_guarded, self._trainer.optimizers)) if may_defer else []
        states = _optimizer_states_in(contents) if optimizers else {}
        targets = {key: dict.fromkeys(state) for key, state in states.items()}
        instead, waits = {**targets, **{id(each): each for each in copies_already}}, []
        part: SnapshotPart = "rest of unchanged" if dump.weights_are_staged else "rest" if dump.kept else "whole"
        if self._weights:
            instead, waits, part = instead | self._weights[0], [self._weights[1].wait], "rest of unchanged"
        snapshot, copies = self._stager.lay_out(contents, part=part, instead=instead)
        with copies.under_way():
            parts = [(targets[key], state.copy()) for key, state in states.items()]
            contents.clear()
            states.clear()
            waits += [copies.wait, *self._stage_optimizers(optimizers, parts, cost)]

        def wait() -> None:
            with ExitStack() as stack:  # All of them, whatever fails.
                for each in reversed(waits):
                    stack.callback(each)

        return snapshot, wait

    def _start_on_weights(self, dump_weights: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        weights = dump_weights()
        stack, self._beside_dump = self._beside_dump, None
        if stack:
            with suppress(Exception):  # `stage` meets the fault again, and reports it to all ranks.
                staged, copies = self._stager.lay_out(weights, part="first")
                stack.enter_context(copies.under_way())
                self._weights = {id(weights): staged}, copies
        return weights

    def _stage_optimizers(
        self, optimizers: list[Optimizer], parts: list[Part], cost: SaveCost
    ) -> list[Callable[[], None]]:
        if not any(state for _, state in parts):
            return []
        unshared = {optimizer: ids for optimizer in optimizers if (ids := unshared_state(optimizer))}
        ids = set().union(*unshared.values())
        shared = [{key: state.pop(key) for key in list(state) if id(state[key]) not in ids} for _, state in parts]
        staged, copies = self._stager.lay_out(shared, part="more")  # Together, since two dumps have the same tensors.
        copies.start()
        for (target, _), items in zip(parts, staged, strict=True):
            target.update(items)
        if not any(state for _, state in parts):
            return [copies.wait]
        deferred = Deferred(self._stager, parts, _gpus_in(parts))
        fence = self._fence = cost.stalling()(deferred.fence)
        return [copies.wait, deferred.wait, *[Guard(optimizer, fence).lift for optimizer in unshared]]

    def _begin_step(self) -> None:
        """Native code may have kept the state's addresses, and need not read `optimizer.state` first."""
        fence, self._fence = self._fence, None
        if fence:
            fence()

    def _count_batch(self) -> None:
        self._batches += 1

    def _size_buffers(self) -> None:
        """An optimizer makes its state at its first step, and a layer may be unfrozen later."""
        if self._next_look is not None and self._batches > self._next_look:
            self._next_look = self._batches + min(self._batches // 2, 64)
            self._stager.warm_up(*expected_size(self._trainer, self._savers))


def _optimizer_states_in(contents: list[Any]) -> dict[int, dict[Any, Any]]:
    """By their ids, the dicts that have a state for each weight."""
    dumps = [each.get("optimizer_states") for each in contents]
    states = [each.get("state") for dump in dumps if type(dump) is list for each in dump if type(each) is dict]
    return {id(state): state for state in states if type(state) is dict}


def _gpus_in(parts: list[Part]) -> set[torch.device]:
    if not torch.cuda.is_initialized():
        return set()
    values = (each for _, state in parts for own in state.values() for each in own.values())
    return {each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda}
