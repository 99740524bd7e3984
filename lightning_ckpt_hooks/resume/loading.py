"""Let the same command load what it saved, and say early where it will not."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import averaged_modules
from lightning_ckpt_hooks.bridge.compat import lightning_classes
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.finders import keeping_loaded_checkpoint, tuned_names
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.policy.hyperparameters import differing
from lightning_ckpt_hooks.resume.spikes import loadable_spike_detection
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.storage.formats.inert_types import allowing_inert_types, why_unloadable
from lightning_ckpt_hooks.torch_state.submodules import ignoring_compile


class Loading:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._weights_only: bool | None = False
        """What the Trainer passes to `torch.load`."""
        self._checked = False
        run.on(Event.LOAD_CHECKPOINT, self._load, Order.EXIT)
        run.on(Event.LOAD_WEIGHTS, self._load_weights, Order.EXIT)
        run.on(Event.FINDER_SEARCH, self._search)
        run.state.on_restored.append(self._compare_hyperparameters)

    def warn_if_unloadable(self, checkpoint: dict[str, Any]) -> None:
        """At the first save, so that nobody learns of it after a pre-emption."""
        if self._checked or self._weights_only is False or not self._run.is_global_zero:
            return
        self._checked = True
        if cause := why_unloadable(checkpoint, weights_only=self._weights_only):
            warn(
                f"This run could not be resumed as it was started: its checkpoints hold what `weights_only=True` "
                f"refuses ({cause}). Allow the type with `torch.serialization.add_safe_globals`, leave it out with "
                "`save_hyperparameters(ignore=...)`, or pass `weights_only=False` to `fit` if you trust the files."
            )

    def _load(self, load: Callable[[], None], weights_only: bool | None) -> None:
        self._weights_only, trainer = weights_only, self._run.trainer
        with allowing_inert_types(), loadable_spike_detection(trainer), ExitStack() as stack:
            for module in trainer.lightning_module, *averaged_modules(trainer):
                stack.enter_context(ignoring_compile(module))
            load()

    def _load_weights(self, load: Callable[[], None], checkpoint: dict[str, Any]) -> None:
        trainer = self._run.trainer
        if trainer.precision == "64-true":  # Lightning widens the module only later, and would round the weights.
            trainer.precision_plugin.convert_module(trainer.lightning_module)
        load()

    def _search(self, search: Callable[[], None], finder: Any) -> None:
        if not self._run.state.source:
            search()
        elif not isinstance(finder, lightning_classes("callbacks.LearningRateFinder")):  # The optimizer has its rate.
            with keeping_loaded_checkpoint(self._run.trainer):
                search()

    def _compare_hyperparameters(self, checkpoint: dict[str, Any]) -> None:
        module = self._run.trainer.lightning_module
        stored = checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY)
        if not (self._run.is_global_zero and isinstance(stored, Mapping)):
            return
        tuned = tuned_names(self._run.trainer)
        if names := [name for name in differing(stored, module.hparams) if name not in tuned]:
            warn(
                f"{self._run.state.source} was saved with other hyperparameters: {listed(names)}. Training goes on "
                "from that file. If this is another experiment, such as a trial of a sweep, give it its own `dirpath`."
            )
