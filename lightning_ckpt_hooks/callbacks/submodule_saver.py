import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge.strategies import is_sharded, require_torch_shards
from lightning_ckpt_hooks.callbacks.exact_validation import bring_exact_validation
from lightning_ckpt_hooks.callbacks.saver_base import FolderCallback
from lightning_ckpt_hooks.directory.retention import KeepLatest
from lightning_ckpt_hooks.formats.casting import cast
from lightning_ckpt_hooks.formats.serialize import require_dense_tensors
from lightning_ckpt_hooks.metrics.global_metrics import GlobalMetrics
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.schedule import Every
from lightning_ckpt_hooks.policy.scores import Monitor
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.pretrained import require_save_pretrained
from lightning_ckpt_hooks.saving.savers.base import SaverOptions
from lightning_ckpt_hooks.saving.savers.exports import ExportSaver
from lightning_ckpt_hooks.torch_state.submodules import find_submodule


class SubmoduleSaver(FolderCallback):
    """Export parts of the model as plain state dicts or Hugging Face folders, which load without Lightning.

    They hold CPU tensors, without the prefixes of DDP and `torch.compile`, and the average under `WeightAveraging`.
    safetensors repeats tied weights, and is built in memory.

    >>> saver = SubmoduleSaver("ckpts", submodule="vision_module.encoder", keep_last=1)

    Args:
        dirpath: A folder or an fsspec URL. The default is `<default_root_dir>/checkpoints`.
        submodule: One dotted path, or several.
        every_n_epochs: How often to write `<path>-epoch=E`. 0 or None is never.
        keep_last: How many of those to keep for each path. None keeps all.
        save_final: Write `<path>-final` at the end of training.
        monitor: Write `<path>-best` whenever this logged value improves.
        mode: "max" or "min". Needed with `monitor`.
        format: "pt", "safetensors", or "pretrained" for a folder that the submodule's `save_pretrained` fills.
        save_frozen: False leaves out the parameters that are frozen, and unchanged since the run began.
        dtype: Cast the floating tensors, as to "bfloat16" or `torch.float16`. One that overflows is an error.
    """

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
        save_frozen: bool = True,
        dtype: str | torch.dtype | None = None,
    ) -> None:
        super().__init__(dirpath, save_frozen)
        self._paths = arguments.texts("submodule", submodule)
        if not self._paths:
            raise ValueError("`submodule` must name at least one path.")
        if monitor is None and mode is not None:
            raise ValueError(f"`mode={mode!r}` needs a `monitor`.")
        self._every = Every(epochs=arguments.optional_count("every_n_epochs", every_n_epochs) or 0)
        self._retention = KeepLatest(arguments.optional_count("keep_last", keep_last, least=1))
        self._save_final = arguments.flag("save_final", save_final)
        self._monitor = None if monitor is None else Monitor(monitor, mode)  # type: ignore[arg-type]
        self._suffix = "." + arguments.choice("format", format, "pt", "safetensors", "pretrained")
        self._dtype = arguments.dtype("dtype", dtype)
        self._stored_arguments = self._stored(self._paths, every_n_epochs, keep_last, monitor, mode)

    @property
    def _format(self) -> str:
        return self._suffix.removeprefix(".")

    def _arguments(self) -> dict[str, Any]:
        return {
            **super()._arguments(),
            "submodule": self._paths,
            "every_n_epochs": self._every.epochs,
            "keep_last": self._retention.last,
            "save_final": self._save_final,
            "monitor": self._monitor and self._monitor.name,
            "mode": self._monitor and self._monitor.mode,
            "format": self._format,
            "dtype": self._dtype,
        }

    def _attach(self, run: Run) -> None:
        super()._attach(run)
        if self._monitor:
            bring_exact_validation(run)
        if run.is_fit:
            require_torch_shards(run.trainer, "SubmoduleSaver")
        if not run.writes:
            return
        if self._monitor:
            run.use(GlobalMetrics).add_monitor(self, self._monitor)
        dirpath = partial(self._dirpath_in, run.trainer)
        saver = ExportSaver(
            run,
            SaverOptions(
                dirpath=dirpath,
                move_aside=partial(self._move_aside, run.trainer),
                kind=f"export {self._suffix}",
                arguments=self._stored_arguments,
                with_frozen=self._save_frozen,
                dtype=self._dtype,
                as_pretrained=self._format == "pretrained",
            ),
            submodules=self._paths,
            suffix="" if self._format == "pretrained" else self._suffix,
            every=self._every,
            keep_last=self._retention.last,
            final=self._save_final,
            monitor=self._monitor,
        )
        self._start_saving(run, saver)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for path in self._paths:  # Not at set-up: the module may build its parts after that.
            _, module = find_submodule(pl_module, path)
            if self._format == "pretrained":
                require_save_pretrained(module, path, with_frozen=self._save_frozen, is_sharded=is_sharded(trainer))
            if is_sharded(trainer):  # There, `state_dict` is a collective.
                continue
            if self._format == "safetensors":
                require_dense_tensors(module.state_dict())
            for name, buffer in module.state_dict().items() if self._dtype else ():
                cast({f"{path}.{name}": buffer}, self._dtype)  # A mask may overflow from the start.
