"""What the save path asks of a saver."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest


@dataclass
class SavedFiles:
    """What a callback shows of its files. It is the same on all ranks, and outlives the run."""

    best_path: str = ""
    best_epoch: int | None = None
    last_path: str = ""
    newest_score: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SaverOptions:
    dirpath: Callable[[], str]
    kind: str
    """Names the saver's files. It is stored, as `arguments` is, so neither may change from release to release."""
    arguments: str
    """Tells two savers of one kind apart, where they share a folder."""
    background: bool = True
    with_optimizer: bool = False
    with_frozen: bool = True
    on_exception: bool = False
    verbose: bool = False
    model_checkpoint: Any = None
    """The callback that loggers are told of. An export has none."""


class Saver(ABC):
    """Lives for one `fit`. All ranks call its methods, unless they say otherwise."""

    commit_order = 0
    """Where one step has several files, the one that a resume would pick is committed last."""
    submodules: tuple[str, ...] = ("",)
    names_metrics = False
    resumes_runs = False
    """Its files are there for training to go on from."""

    def __init__(self, options: SaverOptions) -> None:
        self.options = options
        self.owner = options.kind

    @abstractmethod
    def is_due(self, at: SavePoint) -> bool: ...

    @abstractmethod
    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        """On rank 0, when due. This must change nothing."""

    @abstractmethod
    def served(self, at: SavePoint) -> None: ...

    @abstractmethod
    def unserved(self) -> dict[str, Any]:
        """As plain data, what the present step has made due. Empty if nothing."""

    @abstractmethod
    def take_up(self, unserved: dict[str, Any]) -> None: ...

    @abstractmethod
    def inspect(self, folder: Folder) -> FileMetadata | None:
        """On rank 0, once the folder is open. Returns the file that `last.ckpt` should be, if any."""

    @abstractmethod
    def surplus(self, folder: Folder) -> list[FileMetadata]:
        """On rank 0: the files that are past the saver's limit."""

    def view(self, folder: Folder) -> Any:
        """On rank 0: what every rank should `show`."""
        return None

    def show(self, view: Any) -> None:
        return None
