import os
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.loading.loader import Loader, LoaderOptions
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run


class CheckpointLoader(RunCallback):
    """Load weights before training starts, unless the Trainer is itself resuming.

    The content tells the format. In a dict, the weights are the entry `state_dict` or `model`, or the only one that
    looks like them. All ranks must see a folder or a safetensors file.

    >>> loader = CheckpointLoader("encoder-final.pt", submodule="vision_module.encoder")

    Args:
        path: A Lightning checkpoint, a file with a state dict, or a Hugging Face folder, local or by URL.
        submodule: The dotted path of the part to load into. The file may hold that part or the whole model.
        strict: False loads the keys that match, and warns of the others.
        resume: Also restore all that `ckpt_path` would: optimizers, schedulers, the step count and callbacks.
            From another trainer's file, or with `submodule`, callbacks are left out.
        weights_only: False loads any object, which can run code. Pass it only for a file that you trust.
            torch 2.16 also needs it for its legacy format, which is no zip.
    """

    _weights_suffice = False
    _loader: Loader | None = None
    _of_a_run = ("_loader",)

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        submodule: str | None = None,
        strict: bool = True,
        resume: bool = False,
        weights_only: bool = True,
    ) -> None:
        self._path = arguments.location("path", path)
        self._submodule = None if submodule is None else arguments.text("submodule", submodule)
        self._strict = arguments.flag("strict", strict)
        self._resume = arguments.flag("resume", resume)
        self._weights_only = arguments.flag("weights_only", weights_only)

    def _arguments(self) -> dict[str, Any]:
        return {
            "path": self._path,
            "submodule": self._submodule,
            "strict": self._strict,
            "resume": self._resume,
            "weights_only": self._weights_only,
        }

    def _attach(self, run: Run) -> None:
        loader = Loader(run, LoaderOptions(**self._arguments(), weights_suffice=self._weights_suffice))
        if run.is_first_fit:
            self._loader = loader
            run.on_close(lambda: delattr(self, "_loader"))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loader:  # Not at set-up: the module's parts and its optimizers are made after that.
            self._loader.load()

    def _let_weights_suffice(self) -> None:
        """DI-engine's hook resumes if the file has training state, and otherwise loads only the weights."""
        self._weights_suffice = True
