"""Ask the savers which files they want. This changes nothing in a saver or a folder."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.strategies import delegates_writing
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy.scores import EarnedBy
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.folders import Folders
from lightning_ckpt_hooks.saving.pending import PendingSave
from lightning_ckpt_hooks.saving.plan import PlannedFile, SavePlan
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.savers.base import Saver


class Planner:
    def __init__(self, run: Run) -> None:
        self._run, self._folders, self._pending = run, run.use(Folders), run.use(PendingSave)
        self._is_delegated = delegates_writing(run.trainer)

    def plan(self, point: SavePoint, kept_for: Collection[EarnedBy], *, exiting: bool) -> SavePlan:
        """All ranks call this, and rank 0 decides. `kept_for` is the scores whose weights that rank has kept."""
        point, savers = self._with_values(point), self._folders.savers
        numbered, fields = self._pending.on_rank_zero(partial(self._decide, point, savers, kept_for, exiting))
        return SavePlan(point, [PlannedFile(savers[number], request) for number, request in numbered], **fields)

    def plan_after_error(self, point: SavePoint) -> SavePlan:
        """On rank 0, without the other ranks."""
        savers = [each for each in self._folders.savers if each.options.on_exception]
        numbered, fields = self._decide(point, savers, (), exiting=True)
        return SavePlan(point, [PlannedFile(savers[number], request) for number, request in numbered], **fields)

    def has_winner(self, point: SavePoint, *earned_by: EarnedBy) -> bool:
        """On rank 0: whether such a score is waiting for its file."""
        ranking = [each for each in self._folders.savers if each.monitor]

        def is_found() -> bool:
            return any(request.earned_by in earned_by for _, request in self._requests(point, ranking))

        return self._pending.is_needed_after_write(is_found)

    def _decide(
        self, point: SavePoint, savers: list[Saver], kept_for: Collection[EarnedBy], exiting: bool
    ) -> tuple[list[tuple[int, SaveRequest]], dict[str, Any]]:
        # One write at a time: a slow disk makes training wait, and memory stays flat.
        if not self._pending.is_needed_after_write(lambda: bool(self._requests(point, savers))):
            return [], {}
        self._pending.collect()
        if self._pending.has_failed:
            if not exiting and len(self._folders.distinct) == 1:
                self._pending.raise_error()
            self._folders.stop_remote_retries()
        requests, state = self._requests(point, savers), self._run.state
        state.note_order(max(each.highest_order for each in self._folders.distinct))  # A mirror may have brought some.
        return requests, {
            "order": state.next_order(),
            "run_id": state.id,
            "line": state.line,
            "is_delegated": self._is_delegated,
            "uses_kept": any(request.earned_by in kept_for for _, request in requests),
            "after_failure": self._pending.has_failed,
        }

    def _requests(self, point: SavePoint, savers: list[Saver]) -> list[tuple[int, SaveRequest]]:
        """The requests, each with its saver's index, so that they can be sent to the other ranks."""
        due = ((number, saver) for number, saver in enumerate(savers) if saver.is_due(point))
        return [(number, each) for number, saver in due for each in saver.requests(self._folders.of[saver], point)]

    def _with_values(self, point: SavePoint) -> SavePoint:
        if not any(saver.names_metrics for saver in self._folders.savers):
            return point
        metrics = self._run.use(GlobalMetrics)
        latest = metrics.latest if point.between_epochs else metrics.latest_with_steps()
        return replace(point, values={**metrics.own_values(), **latest})
