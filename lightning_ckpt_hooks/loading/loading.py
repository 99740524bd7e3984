"""Make a run's checkpoints load in a relaunch of the same command, and warn early if they will not."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules, rename_finetuned, swa_modules
from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.finders import keeping_loaded_checkpoint
from lightning_ckpt_hooks.bridge.strategies import default_weights_only, has_own_reader, is_sharded
from lightning_ckpt_hooks.filesystems.locate import is_misread_by_fsspec, split, store_at
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.formats import shards
from lightning_ckpt_hooks.formats.in_memory import InMemoryFile
from lightning_ckpt_hooks.formats.inert_types import allowing_inert_types, load_but_for, why_unloadable
from lightning_ckpt_hooks.formats.metadata import HYPERPARAMETERS
from lightning_ckpt_hooks.frozen.loading import FrozenLoading
from lightning_ckpt_hooks.loading.sharded.loading import ShardedLoading
from lightning_ckpt_hooks.loading.spike_detection import loadable_spike_detection
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.submodules import ignoring_compile, uncompiled


class Loading:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._weights_only: bool | None = False
        """What the Trainer passes to `torch.load`."""
        self._saves, self._warned = 0, False
        self._in_memory: tuple[str, InMemoryFile] | None = None
        run.use(FrozenLoading)
        self._sharded = ShardedLoading(run) if is_sharded(run.trainer) else None
        run.on(Event.LOAD_CHECKPOINT, self._load, Order.EXIT)
        run.on(Event.READ_CHECKPOINT, self._read, Order.TRACK)
        run.on(Event.LOAD_WEIGHTS, self._load_weights, Order.EXIT)
        run.on(Event.FINDER_SEARCH, self._search)

    def read_from_memory(self, path: str, file: InMemoryFile) -> None:
        """Lightning is about to read this path, and is to get these verified bytes."""
        self._in_memory = path, file

    def warn_if_unloadable(self, checkpoint: dict[str, Any]) -> None:
        """Warn now, not after a pre-emption, if a resume would refuse this. Checks saves 1, 2, 4, 8 and so on."""
        self._saves += 1
        if self._warned or self._saves.bit_count() > 1 or self._weights_only is False or not self._run.is_global_zero:
            return
        if has_own_reader(self._run.trainer) and not self._sharded:  # It decides what it accepts.
            return
        is_automatic = self._run.load_request.is_automatic
        unread = ("state_dict", "optimizer_states") if self._sharded else HYPERPARAMETERS if is_automatic else ()
        checkpoint = {key: each for key, each in checkpoint.items() if key not in unread}
        if cause := why_unloadable(checkpoint, weights_only=self._weights_only):
            self._warned = True
            other_way = (
                ""
                if self._sharded or is_automatic
                else " Or pass `weights_only=False` to `fit`, if you trust the files."
            )
            warn(
                f"This run could not be resumed as it was started: its checkpoints hold what `weights_only=True` "
                f"refuses ({cause}). Allow the type with `torch.serialization.add_safe_globals`, or leave it out with "
                f"`save_hyperparameters(ignore=...)`.{other_way}"
            )

    def _load(self, load: Callable[[], None], weights_only: bool | None) -> None:
        trainer = self._run.trainer
        self._weights_only = default_weights_only(trainer) if self._sharded else weights_only
        with allowing_inert_types(), loadable_spike_detection(trainer), ExitStack() as stack:
            for module in trainer.lightning_module, *averaged_modules(trainer), *swa_modules(trainer):
                stack.enter_context(ignoring_compile(module))
            load()
        own_names = {uncompiled(name): name for name, _ in trainer.lightning_module.named_parameters()}
        rename_finetuned(trainer, lambda name: own_names.get(uncompiled(name), name))

    def _read(self, read: Callable[..., Any], path: Any) -> Any:
        if self._sharded:
            return self._sharded.read(read, path)
        if self._in_memory and self._in_memory[0] == str(path):
            file, self._in_memory = self._in_memory[1], None
            torch.cuda.empty_cache()  # This, and the load, are what Lightning's own reader does.
            # A library may keep any object among the hyperparameters, and its users cannot pass `weights_only`.
            if self._run.load_request.is_automatic and (checkpoint := load_but_for(HYPERPARAMETERS, file.stream)):
                return checkpoint | self._own_hyperparameters(checkpoint)
            return torch.load(
                file.stream(last_use=True), map_location=lambda storage, _: storage, weights_only=self._weights_only
            )
        if str(path).startswith(("http://", "https://")) or has_own_reader(self._run.trainer):
            return read()
        store, name = split(path)
        if retrying(store, partial(shards.is_folder, store, name)):
            raise IsADirectoryError(
                f"{path} is a folder, and {type(self._run.trainer.strategy).__name__} loads files. If it is a sharded "
                "checkpoint, resume under the strategy that wrote it, or load its weights with CheckpointLoader."
            )
        if not is_misread_by_fsspec(str(path)):
            return retrying(store, read)
        with tempfile.TemporaryDirectory() as folder:
            retrying(store, partial(store_at(folder).duplicate, "copy.ckpt", store, name))
            return read(os.path.join(folder, "copy.ckpt"))

    def _own_hyperparameters(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        owners = self._run.trainer.lightning_module, self._run.trainer.datamodule  # type: ignore[attr-defined]
        pairs = zip(HYPERPARAMETERS, owners, strict=True)
        return {key: dict(getattr(each, "hparams", {})) for key, each in pairs if key in checkpoint}

    def _load_weights(self, load: Callable[[], None], checkpoint: dict[str, Any]) -> None:
        trainer = self._run.trainer
        if trainer.precision == "64-true":  # Lightning widens the module only later, and would round the weights.
            trainer.precision_plugin.convert_module(trainer.lightning_module)
        load()

    def _search(self, search: Callable[[], None], finder: Any) -> None:
        if not self._run.state.source:
            search()
        elif not isinstance(finder, lightning_classes("callbacks.LearningRateFinder")):  # The rate is already restored.
            with keeping_loaded_checkpoint(self._run.trainer):
                search()
