"""Each rank stages and writes its own shards. Rank 0 coordinates them, and commits the folder as it would a file."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from lightning_ckpt_hooks.bridge.strategies import (
    collective_timeout,
    dumps_through_host,
    is_strategy,
    sharded_weights_key,
)
from lightning_ckpt_hooks.directory.commit import Commit, NewFile, Output
from lightning_ckpt_hooks.distributed.coordinator import Each, Workers
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.errors import with_context
from lightning_ckpt_hooks.formats import left_out
from lightning_ckpt_hooks.formats.dcp_write import GlobalPlan, Share, Shares, Written
from lightning_ckpt_hooks.formats.shards import Checksums
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.backends import commit_outputs
from lightning_ckpt_hooks.saving.contents import outputs_of
from lightning_ckpt_hooks.saving.cost import SaveCost
from lightning_ckpt_hooks.saving.divergence import Divergence
from lightning_ckpt_hooks.saving.divergence_check import first_nan_in
from lightning_ckpt_hooks.saving.dumper import Dump
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.plan import SavePlan
from lightning_ckpt_hooks.saving.sharded.dumps import DeviceDumps
from lightning_ckpt_hooks.saving.snapshots import Snapshots
from lightning_ckpt_hooks.saving.writer import Write, start_thread
from lightning_ckpt_hooks.torch_state.shards import shards_in

_SHARDED_KEYS = "state_dict", "optimizer_states"


class _Variant(NamedTuple):
    with_optimizer: bool
    with_frozen: bool


@dataclass(frozen=True)
class _Snapshot:
    """What one rank's writer works from."""

    checkpoint: dict[str, Any]
    weights_key: str
    frozen: dict[str, str]
    wait: Callable[[], None]
    shares: Shares
    divergence: Divergence

    @property
    def head(self) -> dict[str, Any]:
        return _head(self.checkpoint)

    @cached_property
    def share(self) -> Share:
        self.wait()
        optimizers = enumerate(self.checkpoint.get("optimizer_states", []))
        state = {f"optimizer_{index}": each for index, each in optimizers}
        return self.shares.of({self.weights_key: self.checkpoint["state_dict"], **state})

    def do(self, task: tuple[Any, ...]) -> Any:
        return getattr(self, task[0])(*task[1:])

    def diverged(self) -> str | None:
        values = list(self.share.local_values())
        weights = {path[1]: each for path, each in values if path[0] == self.weights_key}
        state = {tuple(path): each for path, each in values if path[0] != self.weights_key}
        return self.divergence.in_weights(weights) or first_nan_in(state)

    def plan(self, variant: _Variant) -> bytes:
        return self._share_of(variant).plan()

    def write(self, variant: _Variant, path: str, places: list[int]) -> Written:
        return self._share_of(variant).write(path, places)

    def _share_of(self, variant: _Variant) -> Share:
        def is_left_out(path: tuple[Any, ...]) -> bool:
            if path[0] == self.weights_key:
                return not variant.with_frozen and path[1] in self.frozen
            return not variant.with_optimizer

        return self.share if all(variant) else self.share.without(is_left_out)


class ShardedBackend:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._weights_key = run, run.trainer, str(sharded_weights_key(run.trainer))
        self._snapshots, self._divergence = run.use(Snapshots), run.use(Divergence)
        self._workers = Workers(run.ranks.size, "writes", collective_timeout(run.trainer))
        self._shares = Shares()
        self._plans: dict[_Variant, GlobalPlan] = {}
        self._warned_of: set[str] = set()
        self._serving: threading.Thread | None = None
        run.on_close(self._join)
        if dumps_through_host(run.trainer):
            run.use(DeviceDumps)

    def stage(self, plan: SavePlan, dump: Dump, ranks: Ranks, cost: SaveCost) -> Write | None:
        commit, checkpoint = Commit(), dump.checkpoint
        exports = outputs_of(self._run, plan, plan.exports, dump) if ranks.is_global_zero else []
        if not checkpoint:
            return Write(commit, partial(commit_outputs, commit, exports, plan, self._divergence)) if exports else None
        self._join()  # Rank 0 has waited for the last write, so this is quick.
        has_all = all(saver.options.with_frozen for saver, _ in plan.checkpoints)
        frozen = {} if has_all else self._run.use(FrozenWeights).unchanged(checkpoint["state_dict"], {})
        own: list[_Snapshot] = []
        try:
            ranks.on_each(lambda: own.append(self._snapshot(plan, dump, frozen, cost)))
        except Exception as error:
            raise with_context(error, f"Could not save step {self._trainer.global_step}") from error
        if ranks.is_global_zero:
            return Write(commit, partial(self._coordinate, commit, plan, own[0], exports), self._workers.dismiss)
        if plan.in_background:
            self._serving = start_thread(partial(self._workers.serve, own[0].do))
        else:
            self._workers.serve(own[0].do)
        return None

    def _join(self) -> None:
        """On ranks other than 0, wait for this rank's part of the pending write."""
        if self._serving:
            self._serving.join()
            self._serving = None

    def _snapshot(self, plan: SavePlan, dump: Dump, frozen: dict[str, str], cost: SaveCost) -> _Snapshot:
        is_zero, wait = self._run.is_global_zero, lambda: None
        contents = [{key: each for key, each in dump.checkpoint.items() if is_zero or key in _SHARDED_KEYS}]
        self._warn_of_shards_in(_head(contents[0]))
        if plan.in_background:
            dump.release()
            # FSDPStrategy cuts each of its shards out of a gathered tensor.
            cut_out = list(shards_in(contents, "ShardedTensor")) if is_strategy(self._trainer, "FSDPStrategy") else []
            contents, wait = self._snapshots.stage(plan, dump, contents, cost, cut_out)
        return _Snapshot(contents[0], self._weights_key, frozen, wait, self._shares, self._divergence)

    def _warn_of_shards_in(self, head: dict[str, Any]) -> None:
        if keys := [key for key, each in head.items() if key not in self._warned_of and [*shards_in(each)]]:
            self._warned_of.update(keys)
            warn(
                f"The checkpoint has sharded tensors under {listed(keys)}. As in Lightning, only rank 0's part of them "
                "is saved, and a resume gives that to every rank. Gather them with `full_tensor()` when you save."
            )

    def _coordinate(self, commit: Commit, plan: SavePlan, snapshot: _Snapshot, exports: list[Output]) -> None:
        files: dict[_Variant, list[NewFile]] = {}
        for file in sorted(plan.checkpoints, key=lambda each: not each.saver.options.with_frozen):
            variant = _Variant(file.saver.options.with_optimizer, file.saver.options.with_frozen or not snapshot.frozen)
            files.setdefault(variant, []).append(plan.new_file(file, self._run.use(Folders)))
        with self._workers.coordinating(snapshot.do) as each:
            try:
                diverged = next(filter(None, each([("diverged",)] * self._workers.size)), None)
            except Exception as error:
                first = next(iter(files.values()))[0]
                raise with_context(error, f"Could not save {first.folder.store.path(first.entry.name)}") from error
            outputs = []
            for variant, own in files.items():
                head = left_out.checkpoint_without(snapshot.head, {} if variant.with_frozen else snapshot.frozen)
                outputs.append(Output(head, own, diverged, partial(self._write_parts, each, variant)))
            commit_outputs(commit, [*exports, *outputs], plan, self._divergence)

    def _write_parts(self, each: Each, variant: _Variant, folder: Store) -> Checksums:
        own, whole = each([("plan", variant)] * self._workers.size), self._plans.get(variant)
        if whole is None or whole.made_from != own:
            whole = self._plans[variant] = GlobalPlan(own)
        return whole.finish(folder.url, each([("write", variant, *task) for task in whole.tasks(folder.url)]))


def _head(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in checkpoint.items() if key not in _SHARDED_KEYS}
