"""The members of `ModelCheckpoint` that users, loggers and other tools read, answered from our files."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
import yaml
from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import ModelCheckpointFacade
from lightning_ckpt_hooks.bridge.customizing import ignored_overrides
from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.filesystems.locate import split, store_at
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.policy.naming import Template
from lightning_ckpt_hooks.saving.saved_files import SavedFiles


class derived(property):
    """A stock saver has an attribute here, which tools may assign."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, saver: object, value: object) -> None:
        warn(f"{type(saver).__name__} ignores an assignment to `{self._name}`, which it works out itself.")


class AsModelCheckpoint(ModelCheckpointFacade):
    dirpath: str | None
    filename: str | None
    auto_insert_metric_name: bool
    save_top_k: int
    monitor: str | None = None
    mode = "min"
    save_last: bool | str = False
    save_on_exception = False
    _files: SavedFiles
    _only_shown: dict[str, Any]
    """The attributes that the saver does not read, with the values that they were given."""

    def _wait_for_write(self, *, copies: bool = False) -> None:
        """So that the paths name files that exist. `last.ckpt` is one of the `copies`."""

    def _template(self, filename: str | None = None) -> Template:
        return Template(filename or self.filename or "{epoch}-{step}", labelled=self.auto_insert_metric_name)

    def _show_only(self, *names: str) -> None:
        self._only_shown = {name: getattr(self, name) for name in names}

    def _warn_of_unheeded(self, trainer: Trainer) -> None:
        assigned = [name for name, value in self._only_shown.items() if getattr(self, name) != value]
        if (names := [*assigned, *ignored_overrides(self, trainer)]) and trainer.is_global_zero:
            warn(
                f"{type(self).__name__} has a save path of its own, and ignores your {listed(names)}. Use its "
                "arguments, or `on_save_checkpoint` to change a file's content, or a CheckpointIO plugin to write it."
            )

    @derived
    def every_n_epochs(self) -> int:
        return 0

    @property
    def best_model_path(self) -> str:
        self._wait_for_write()
        return self._files.view.best_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._files.assign(best_path=path)

    @property
    def last_model_path(self) -> str:
        self._wait_for_write(copies=True)
        return self._files.view.last_path

    @last_model_path.setter
    def last_model_path(self, path: str) -> None:
        self._files.assign(last_path=path)

    @derived
    def best_model_score(self) -> torch.Tensor | None:
        return _tensor(self._files.best_score)

    @derived
    def current_score(self) -> torch.Tensor | None:
        return _tensor(self._files.newest_score)

    @derived
    def best_k_models(self) -> dict[str, torch.Tensor | None]:
        self._wait_for_write()
        return {path: _tensor(score) for path, score in self._files.scores.items()}

    @derived
    def kth_best_model_path(self) -> str:
        """The worst file that is kept. As in Lightning, it is empty until there are `save_top_k`."""
        self._wait_for_write()
        scores, worst = self._scores(), self._files.view.worst_path
        return worst if worst in scores and len(scores) >= self.save_top_k else ""

    @derived
    def kth_value(self) -> torch.Tensor | None:
        path = self.kth_best_model_path
        return _tensor(self._files.scores[path] if path else math.inf if self.mode == "min" else -math.inf)

    def _scores(self) -> dict[str, float]:
        return {path: score for path, score in self._files.scores.items() if score is not None}

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        """Whether this score would get a file."""
        if current is None or self.save_top_k == 0:
            return False
        if self.save_top_k == -1 or not (path := self.kth_best_model_path):
            return True
        return trainer.strategy.reduce_boolean_decision(self._beats(float(current), self._scores()[path]))

    def _beats(self, score: float, other: float) -> bool:
        return False

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        values: dict[str, Any] = {
            name: each.item() if torch.is_tensor(each) and each.numel() == 1 else each for name, each in metrics.items()
        }
        stem = (
            "last"
            if filename == "last"
            else self._template(filename).render(values.get("epoch", 0), values.get("step", 0), values)
        )
        name = "-".join(filter(None, (prefix, stem, None if ver is None else f"v{ver}"))) + ".ckpt"
        return store_at(self.dirpath).path(name) if self.dirpath else name

    def file_exists(self, filepath: str | os.PathLike[str], trainer: Trainer) -> bool:
        """All ranks call this, and get rank 0's answer."""
        self._wait_for_write(copies=True)
        store, name = split(filepath)
        return trainer.strategy.reduce_boolean_decision(trainer.is_global_zero and bool(store.stat(name)), all=False)

    def to_yaml(self, filepath: str | os.PathLike[str] | None = None) -> None:
        """Write each kept file's path and score, by default to `best_k_models.yaml` in `dirpath`."""
        if filepath is None and self.dirpath is None:
            raise ValueError("`to_yaml` needs a path while the saver has no `dirpath`.")
        self._wait_for_write()
        store, name = split(filepath) if filepath else (store_at(str(self.dirpath)), "best_k_models.yaml")
        store.write(name, lambda stream: stream.write(yaml.safe_dump(without_secrets(self._scores())).encode()))


def _tensor(score: float | None) -> torch.Tensor | None:
    return None if score is None else torch.tensor(score, device="cpu")
