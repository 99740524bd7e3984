"""Whether a score wins a file. The best saver and the best export share this."""

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import KeepBest, Outlook
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy.scores import Candidate, Observation
from lightning_ckpt_hooks.run.run import Run


class ScoreJudge:
    def __init__(self, run: Run, keep: KeepBest) -> None:
        self.keep = keep
        self.candidate: Candidate | None = None
        """The score that the next save point judges."""
        self._to_beat: float | None = None
        run.use(GlobalMetrics).watch(self._observe)

    def outlook(self, folder: Folder, owner: str) -> Outlook | None:
        """On rank 0. None unless the candidate wins a file."""
        # A score that would lose once the pending write is committed need not wait for that write.
        if self.candidate is None or not self.keep.monitor.beats(self.candidate.score, self._to_beat):
            return None
        case = self.candidate.score, folder.series(owner), folder.exists
        return self.keep.outlook(*case) if self.keep.admits(*case) else None

    def stored(self) -> list[object] | None:
        return list(self.candidate) if self.candidate else None

    def restart(self, stored: list[object] | None = None) -> None:
        self.candidate = Candidate._make(stored) if stored else None

    def expect(self, outlook: Outlook | None) -> None:
        """That of the file being written, or None once there is none."""
        self._to_beat = outlook.to_beat if outlook else None

    def _observe(self, seen: Observation) -> None:
        self.candidate = self.keep.monitor.nominate(seen, self.candidate)
