"""Whether a score wins a file. The best saver and the best export share this."""

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import KeepBest
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy.scores import Candidate, Observation
from lightning_ckpt_hooks.run.run import Run


class ScoreJudge:
    def __init__(self, run: Run, keep: KeepBest) -> None:
        self.keep = keep
        self.candidate: Candidate | None = None
        """The score that the next save point judges."""
        self._pending: float | None = None
        run.use(GlobalMetrics).watch(self._observe)

    def wins(self, folder: Folder, owner: str) -> bool:
        """On rank 0."""
        if self.candidate is None:
            return False
        score = self.candidate.score
        # A score that loses to the file being written need not wait for that write.
        if self.keep.top_k == 1 and not self.keep.monitor.beats(score, self._pending):
            return False
        return self.keep.admits(score, folder.series(owner), folder.exists)

    def stored(self) -> list[object] | None:
        return list(self.candidate) if self.candidate else None

    def restart(self, stored: list[object] | None = None) -> None:
        self.candidate = Candidate._make(stored) if stored else None

    def expect(self, score: float | None) -> None:
        """The score of the file that is being written, or None once there is none."""
        self._pending = score

    def _observe(self, seen: Observation) -> None:
        self.candidate = self.keep.monitor.nominate(seen, self.candidate)
