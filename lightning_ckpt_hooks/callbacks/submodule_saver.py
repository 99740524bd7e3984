import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge import weights
from lightning_ckpt_hooks.bridge.base import Saver
from lightning_ckpt_hooks.bridge.run import Fit, Run
from lightning_ckpt_hooks.bridge.wishes import Occasion, Wish
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.naming import safe
from lightning_ckpt_hooks.policy.retention import Retention
from lightning_ckpt_hooks.policy.schedule import Every, Moment
from lightning_ckpt_hooks.policy.scores import Candidate, Monitor
from lightning_ckpt_hooks.storage.folder import Folder
from lightning_ckpt_hooks.storage.formats.serialize import require_dense_tensors
from lightning_ckpt_hooks.storage.series import Series


class SubmoduleSaver(Saver):
    """Export parts of the model as plain state dicts, which load without Lightning.

    >>> saver = SubmoduleSaver("ckpts", submodule="vision_module.encoder", keep_last=1)

    Args:
        dirpath: A folder or an fsspec URL. The default is `<default_root_dir>/checkpoints`.
        submodule: One dotted path, or several.
        every_n_epochs: How often to write `<path>-epoch=E`. 0 or None is never.
        keep_last: How many of those to keep for each path. None keeps all.
        save_final: Write `<path>-final` at the end of training.
        monitor: Write `<path>-best` whenever this logged value improves.
        mode: "max" or "min". Needed with `monitor`.
        format: "pt" or "safetensors".
    """

    _exports = True

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        submodule: str | Sequence[str],
        every_n_epochs: int | None = 1,
        keep_last: int | None = None,
        save_final: bool = True,
        monitor: str | None = None,
        mode: str | None = None,
        format: str = "pt",
    ) -> None:
        super().__init__(dirpath)
        self._paths = arguments.texts("submodule", submodule)
        if not self._paths:
            raise ValueError("`submodule` must name at least one path.")
        if monitor is None and mode is not None:
            raise ValueError(f"`mode={mode!r}` needs a `monitor`.")
        self._every = Every(epochs=arguments.optional_count("every_n_epochs", every_n_epochs) or 0)
        self._retention = Retention(arguments.optional_count("keep_last", keep_last, least=1))
        self._save_final = arguments.flag("save_final", save_final)
        self._monitor = None if monitor is None else Monitor(monitor, mode)  # type: ignore[arg-type]
        self._suffix = "." + arguments.choice("format", format, "pt", "safetensors")
        self._arguments = repr((self._paths, every_n_epochs, keep_last, monitor, mode))

    @property
    def _kind(self) -> str:
        return f"export {self._suffix}"

    def _join(self, run: Run) -> None:
        if isinstance(run, Fit):
            weights.refuse_sharded(run.trainer, "SubmoduleSaver")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for path in self._paths:  # Not at set-up: the module may build its parts after that.
            _, module = weights.find_submodule(pl_module, path)
            if self._suffix == ".safetensors":
                require_dense_tensors(module.state_dict())

    def _begin(self, fit: Fit) -> None:
        self._epoch_due = self._final_done = False
        self._candidate: Candidate | None = None

    def _on(self, fit: Fit, moment: Moment) -> None:
        self._epoch_due |= self._every.due(moment)
        if self._monitor:
            self._candidate = self._monitor.nominate(moment, self._candidate)

    @property
    def _best_series(self) -> str:
        return f"best {self._monitor.mode} {self._monitor.name}" if self._monitor else "best"

    def _inspect(self, folder: Folder) -> None:
        for path in self._paths:
            for entry in folder.owned(f"{self._owner} {path} {self._best_series}").by_age.copy():
                folder.holds(entry)

    def _final_due(self, at: Occasion) -> bool:
        return self._save_final and at.final and (at.weights_changed or not self._final_done)

    def _is_due(self, at: Occasion) -> bool:
        return self._epoch_due or self._candidate is not None or self._final_due(at)

    def _wishes(self, folder: Folder, at: Occasion) -> list[Wish]:
        return [wish for path in self._paths for wish in self._wishes_for(path, folder, at)]

    def _wishes_for(self, path: str, folder: Folder, at: Occasion) -> list[Wish]:
        assert self._run is not None
        select = partial(weights.select, self._run.trainer.lightning_module, path)

        def wish(series: str, ending: str) -> tuple[Wish, Series]:
            owner = f"{self._owner} {path} {series}"
            return Wish(owner, safe(f"{path}-{ending}"), self._suffix, select=select), folder.owned(owner)

        wishes = []
        if self._epoch_due:
            new, owned = wish("epochs", f"epoch={at.epoch}")
            redone = owned.at(at.epoch)
            wishes.append(replace(new, obsolete=redone + self._retention.expired(owned.without(redone), folder.exists)))
        if self._monitor and self._candidate:
            score, early = self._candidate
            new, owned = wish(self._best_series, "best")
            ranked = owned.sorted_by(self._monitor.rank)
            if self._monitor.displaced(score, list(filter(folder.exists, ranked)), 1) is not None:
                wishes.append(replace(new, obsolete=ranked.copy(), monitor=self._monitor, score=score, early=early))
        if self._final_due(at):
            new, owned = wish("final", "final")
            wishes.append(replace(new, obsolete=owned.by_age.copy()))
        return wishes

    def _served(self, at: Occasion) -> None:
        self._epoch_due, self._candidate, self._final_done = False, None, at.final
