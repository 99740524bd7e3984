import os
from typing import Any

from lightning_ckpt_hooks.bridge.base import CheckpointSaver
from lightning_ckpt_hooks.bridge.run import Fit
from lightning_ckpt_hooks.bridge.wishes import Occasion, Wish
from lightning_ckpt_hooks.messages import log
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.naming import safe
from lightning_ckpt_hooks.policy.retention import CHECKED
from lightning_ckpt_hooks.policy.schedule import Every, Moment
from lightning_ckpt_hooks.policy.scores import Candidate, Monitor
from lightning_ckpt_hooks.storage.folder import Folder


class BestCheckpoint(CheckpointSaver):
    """Keep the checkpoints with the best value of a metric, taken over all ranks.

    >>> saver = BestCheckpoint("ckpts", monitor="val/acc", mode="max", save_top_k=2)

    Args:
        dirpath: A folder or an fsspec URL. The default is `<default_root_dir>/checkpoints`.
        monitor: The name of a logged value.
        mode: "max" or "min".
        save_top_k: How many files to keep. -1 keeps all, and 0 none.
        min_delta: By how much a value must beat the one that it would push out.
        ties: Whether the "first" or the "last" of equal values wins.
        every_n_train_steps: Judge a value of `training_step` every so many optimizer steps.
        save_optimizer: False leaves out the optimizer state. Such a file cannot be resumed.
        filename: A template in Lightning's syntax.
        background: Write while training goes on.
    """

    _commit_order = 1
    _monitor: Monitor

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        monitor: str,
        mode: str,
        save_top_k: int = 1,
        min_delta: float = 0.0,
        ties: str = "first",
        every_n_train_steps: int | None = None,
        save_optimizer: bool = True,
        filename: str | None = None,
        background: bool = True,
    ) -> None:
        super().__init__(dirpath, filename, save_optimizer, background)
        steps = arguments.optional_count("every_n_train_steps", every_n_train_steps)
        self._monitor = Monitor(monitor, mode, min_delta, ties, Every(steps) if steps else None)
        self.monitor, self.mode = monitor, mode
        self.save_top_k = arguments.count("save_top_k", save_top_k, least=-1)
        self._arguments = repr((save_top_k, min_delta, ties, steps, filename, save_optimizer))
        self._best_epoch: int | None = None

    @property
    def _kind(self) -> str:
        return f"best {self.mode} {self.monitor}"

    def _reset(self) -> None:
        self._forget_files()

    def _begin(self, fit: Fit) -> None:
        self._candidate: Candidate | None = None
        self._scores = {}

    def _on(self, fit: Fit, moment: Moment) -> None:
        self._candidate = self._monitor.nominate(moment, self._candidate)

    def _is_due(self, at: Occasion) -> bool:
        return self._candidate is not None

    def _wishes(self, folder: Folder, at: Occasion) -> list[Wish]:
        assert self._candidate is not None
        score, early = self._candidate
        owned = folder.owned(self._owner)
        ranked = owned.sorted_by(self._monitor.rank)
        if any(each.score == score and folder.exists(each) for each in owned.at(at.epoch, at.step)):
            return []  # A resumed run has come by the same point again.
        gone = [] if self.save_top_k == -1 else [each for each in ranked[:CHECKED] if not folder.exists(each)]
        kept = [each for each in ranked[:CHECKED] if each not in gone] + ranked[CHECKED:] if gone else ranked
        losers = self._monitor.displaced(score, kept, self.save_top_k)
        if losers is None:
            return []
        name = self._monitor.name
        if self._template:
            stem = self._template.render(at.epoch, at.step, {**at.values, name: score})
        else:
            stem = safe(f"best-epoch={at.epoch}-step={at.step}-{name}={score:.4f}")
        return [
            Wish(self._owner, stem, ".ckpt", losers + gone, self._monitor, score, early, not self.save_weights_only)
        ]

    def _served(self, at: Occasion) -> None:
        self._candidate = None

    def _inspect(self, folder: Folder) -> None:
        # A damaged file must not set the bar, or push a whole one out.
        any(map(folder.holds, folder.owned(self._owner).sorted_by(self._monitor.rank).copy()))

    def _view(self, folder: Folder) -> dict[str, Any]:
        """Of the scores, only those that have changed. None stands for a file that is no longer there."""
        owned, best = folder.owned(self._owner), None
        scores = {name: owned.by_name[name].score if name in owned.by_name else None for name in owned.changed}
        for entry in owned.sorted_by(self._monitor.rank):
            if folder.exists(entry):
                best, scores[entry.name] = entry, entry.score
                break
            scores[entry.name] = None
        return {
            "_scores": {folder.store.path(name): scores[name] for name in sorted(scores)},
            "_best_path": folder.store.path(best.name) if best else "",
            "_best_epoch": best.epoch if best else None,
            "_newest_score": owned.newest.score if owned.newest else None,
        }

    def _show(self, view: dict[str, Any]) -> None:
        for path, score in view["_scores"].items():
            self._scores[path] = score
            if score is None:
                del self._scores[path]
        super()._show({**view, "_scores": self._scores})

    def _end(self, fit: Fit) -> None:
        if self._best_path and fit.ranks.is_global_zero:
            score = self._scores[self._best_path]
            log.info(f"Best {self.monitor}: {score:.6g} at epoch {self._best_epoch}, in {self._best_path}")
