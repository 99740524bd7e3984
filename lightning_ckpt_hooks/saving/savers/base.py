"""What the driver asks of a saver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.retention import Keep
from lightning_ckpt_hooks.policy.scores import Monitor
from lightning_ckpt_hooks.saving.requests import SavePoint, SaveRequest
from lightning_ckpt_hooks.saving.saved_files import SavedFiles, View


@dataclass(frozen=True, kw_only=True)
class SaverOptions:
    dirpath: Callable[[], str]
    move_aside: Callable[[str], bool]
    """If `dirpath` is the default, adds this ending to it, and returns True."""
    kind: str
    """Names the saver's files. It is stored, as `arguments` is, so neither may change from release to release."""
    arguments: str
    """Tells two savers of one kind apart, where they share a folder."""
    background: bool = True
    with_optimizer: bool = False
    with_frozen: bool = True
    dtype: str | None = None
    as_pretrained: bool = False
    """An export is a folder that the submodule's `save_pretrained` fills."""
    on_exception: bool = False
    verbose: bool = False
    model_checkpoint: Any = None
    """The callback that loggers are told of. An export has none."""


class Saver(ABC):
    """Lives for one `fit`. All ranks call its methods, unless they say otherwise."""

    commit_order = 0
    """Where one step has several files, the one that a resume would pick is committed last."""
    submodules: tuple[str, ...] = ("",)
    monitor: Monitor | None = None
    names_metrics = False
    files: SavedFiles | None = None
    """What its callback shows."""
    saves_regularly = False
    """Its files are there to resume from."""
    save_last: bool | str = False
    """Whether `last.ckpt` follows its files, and with "link" as a symbolic link."""

    def __init__(self, options: SaverOptions) -> None:
        self.options = options
        self.owner = options.kind
        self.key = f"{options.kind} {options.arguments}"

    def share_folder(self) -> None:
        """Add the arguments to `owner`, as another saver of this kind shares the folder. A lone saver omits them."""
        self.owner = self.key

    @abstractmethod
    def keeps(self) -> dict[str, Keep]:
        """For each of its series, by owner, which files stay."""

    @abstractmethod
    def is_due(self, at: SavePoint) -> bool: ...

    @abstractmethod
    def requests(self, folder: Folder, at: SavePoint) -> list[SaveRequest]:
        """On rank 0, when due. This must change nothing."""

    @abstractmethod
    def clear_due(self, at: SavePoint) -> None:
        """Clear what was due: it has been planned, or was not needed."""

    @abstractmethod
    def unserved(self) -> dict[str, Any]:
        """As plain data, what the present step has made due. Empty if nothing."""

    @abstractmethod
    def restore_due(self, unserved: dict[str, Any]) -> None: ...

    def expect(self, request: SaveRequest) -> None:
        """This file is being written. The next `show` has the outcome."""
        return None

    def view(self, folder: Folder, changed: Iterable[str]) -> View | None:
        """On rank 0, from any thread: what every rank should `show`, once the files of these names may have changed."""
        return None

    def show(self, view: View | None) -> None:
        return None
