"""Hand `CheckpointLoader`'s file to Lightning, which then resumes from it as from `ckpt_path`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import has_own_reader, is_sharded
from lightning_ckpt_hooks.filesystems.locate import split
from lightning_ckpt_hooks.formats.examine import is_foreign_format
from lightning_ckpt_hooks.loading import warm_start
from lightning_ckpt_hooks.loading.loading import Loading
from lightning_ckpt_hooks.run.run import Run

_LIGHTNING_KEYS = {"loops", "state_dict", "pytorch-lightning_version"}


class ResumeFromLoader:
    """Does nothing if the Trainer has its own `ckpt_path`, or if the file is not a Lightning checkpoint."""

    def __init__(self, run: Run, path: str, read: Callable[[], Any], *, strict: bool) -> None:
        """All ranks call `read` together."""
        self._run, self._trainer, self._path, self._read, self._strict = run, run.trainer, path, read, strict
        self._ranks = run.ranks
        self._content: Any = None
        self.is_lightnings = is_sharded(run.trainer)
        """Lightning loads the file itself. Some strategies that shard do so only after `on_fit_start`."""
        self.mismatch = ""
        self._is_loading = False
        run.use(Loading)
        run.on(Event.LOAD_CHECKPOINT, self._load, Order.TRACK)
        run.on(Event.READ_CHECKPOINT, lambda read, path: self._content if self._is_loading else read())
        run.on(Event.LOAD_WEIGHTS, self._load_weights)

    def take_content(self) -> Any:
        """The file's content, once, if we have read it."""
        content, self._content = self._content, None
        return content

    def _load(self, load: Callable[..., None], weights_only: bool | None, *resolved: Any) -> None:
        if self._run.load_request.path:
            return load(*resolved)
        self._open()
        if not self.is_lightnings:
            return load(*resolved)
        self._is_loading = self._content is not None  # A finder loads files of its own later.
        load(self._path)
        self._is_loading = False
        return None

    def _open(self) -> None:
        is_foreign = partial(self._ranks.on_rank_zero, lambda: is_foreign_format(*split(self._path)))
        if self.is_lightnings or (has_own_reader(self._trainer) and is_foreign()):
            self.is_lightnings = True
            return
        self._content = self._read()
        if isinstance(self._content, Mapping) and self._content.keys() >= _LIGHTNING_KEYS:
            self._content, self.is_lightnings = {"lr_schedulers": [], **self._content}, True

    def _load_weights(self, load: Callable[[], None], checkpoint: dict[str, Any]) -> None:
        """After the module's `on_load_checkpoint`, which may have changed the keys."""
        if not self._is_loading:
            return load()
        module, weights = self._trainer.lightning_module, checkpoint["state_dict"]
        strict = self._strict and module.strict_loading
        mismatch = self._ranks.on_each(
            lambda: warm_start.load_weights(module, None, weights, self._path, strict=strict).mismatch
        )
        warm_start.refresh_averages(self._trainer)
        self.mismatch = mismatch[0] if module.strict_loading else ""
        return None
