"""Whether a score wins a file. The best saver and the best export share this."""

from typing import Any

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.measures import alike, leading
from lightning_ckpt_hooks.directory.retention import KeepBest, Outlook
from lightning_ckpt_hooks.directory.series import Kind
from lightning_ckpt_hooks.formats.metadata import Measure
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.metrics.measure import Measures
from lightning_ckpt_hooks.policy.scores import Candidate, Observation
from lightning_ckpt_hooks.run.run import Run


class ScoreJudge:
    def __init__(self, run: Run, keep: KeepBest) -> None:
        self._run, self.keep, self._measures = run, keep, run.use(Measures)
        self.candidate: Candidate | None = None
        """The score that the next save point judges."""
        self._measure: Measure | None = None
        """That of this launch's first score."""
        self._to_beat: float | None = None
        run.use(GlobalMetrics).watch(self._observe)

    def measure_in(self, folder: Folder, owner: str) -> Measure:
        """That of the ranking which this launch's scores join."""
        known = [each.measure for each in folder.kinds(owner)]
        if self._measure is None:
            return leading(each for measure in known for each in folder.series(owner, measure).by_age[-1:])
        return alike(self._measure, [*known, *(each.measure for each in folder.lost if each.owner == owner)])

    def outlook(self, folder: Folder, owner: str) -> Outlook | None:
        """On rank 0. None unless the candidate wins a file."""
        # A score that would lose once the pending write is committed need not wait for that write.
        if self.candidate is None or not self.keep.monitor.beats(self.candidate.score, self._to_beat):
            return None
        measure = self.measure_in(folder, owner)
        case = self.candidate.score, folder.series(owner, measure), folder.exists
        if not self.keep.admits(*case):
            return None
        is_apart = bool(folder.kinds(owner)) and not folder.series(owner, measure).by_age
        return self.keep.outlook(*case)._replace(
            measure=measure, lost=folder.lost_score(Kind(owner, measure)), is_apart=is_apart
        )

    def stored(self) -> list[object] | None:
        return [*self.candidate, *(self._measure or ())] if self.candidate else None

    def restart(self, stored: list[Any] | None = None) -> None:
        self.candidate = Candidate(*stored[:2]) if stored else None
        if stored and stored[2:]:
            self._measure = Measure(*stored[2:])

    def expect(self, outlook: Outlook | None) -> None:
        """That of the file being written, or None once there is none."""
        self._to_beat = outlook.to_beat if outlook else None
        if outlook and outlook.is_apart and self._run.is_global_zero:
            warn(
                f"This launch takes {self.keep.monitor.name!r} on other data, or with another limit on the batches, "
                "than the best files so far. It ranks its own files apart, and those stay."
            )

    def _observe(self, seen: Observation) -> None:
        self.candidate = self.keep.monitor.nominate(seen, self.candidate)
        if self.candidate and self._measure is None:
            self._measure = self._measures.of(self.keep.monitor.name, seen)
