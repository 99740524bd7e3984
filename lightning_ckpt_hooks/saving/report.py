"""The outcome of a save, and who is told of it."""

import weakref
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.messages import as_size, log
from lightning_ckpt_hooks.saving.cost import SaveCost
from lightning_ckpt_hooks.saving.savers.base import Saver


class SavedFile(NamedTuple):
    path: str
    step: int
    size: int
    resumable: bool

    @classmethod
    def of(cls, folder: Folder, entry: FileMetadata) -> "SavedFile":
        return cls(folder.path(entry), entry.step, entry.size, entry.resumable and entry.is_good)


class SaveReport(NamedTuple):
    step: int
    files: list[tuple[Saver, SavedFile]]
    """Those that are committed."""
    error: Exception | None
    warnings: list[str]
    diverged: str | None
    cost: SaveCost

    def tell_user_and_loggers(self, trainer: Trainer) -> None:
        for saver, file in self.files:
            if saver.options.verbose:
                log.info(
                    f"Saved {file.path} ({as_size(file.size)}): training lost {self.cost.stall_seconds:.3f} s, "
                    f"and it was committed after {self.cost.commit_seconds:.3f} s."
                )
        for saver in dict(self.files):
            if saver.options.model_checkpoint:
                callback: Any = weakref.proxy(saver.options.model_checkpoint)
                for logger in trainer.loggers:
                    logger.after_save_checkpoint(callback)
