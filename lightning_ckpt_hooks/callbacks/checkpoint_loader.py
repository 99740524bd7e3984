import os
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge.strategies import is_sharded, refuse_sharded, require_torch_shards
from lightning_ckpt_hooks.formats.examine import NeedsUnpickling
from lightning_ckpt_hooks.formats.state_dicts import find_weights
from lightning_ckpt_hooks.frozen.loading import Completion
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.loading import warm_start
from lightning_ckpt_hooks.loading.delivery import load_on_all
from lightning_ckpt_hooks.loading.resolver import Resolver
from lightning_ckpt_hooks.loading.resume_from_loader import ResumeFromLoader
from lightning_ckpt_hooks.loading.sharded.warm_start import load_shards, open_on_all
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.messages import log, warn
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.driver import Checkpointer


class CheckpointLoader(RunCallback):
    """Load weights before training starts, unless the Trainer is itself resuming.

    >>> loader = CheckpointLoader("encoder-final.pt", submodule="vision_module.encoder")

    Args:
        path: A Lightning checkpoint, a file with a state dict, or a Hugging Face folder, local or by URL.
        submodule: The dotted path of the part to load into. The default is the whole module.
        strict: False loads the keys that match, and warns of the others.
        resume: Also restore all that `ckpt_path` would: optimizers, schedulers, the step count and callbacks.
        weights_only: False loads any object, which can run code. Pass it only for a file that you trust.
    """

    _weights_suffice = False
    """DI-engine's hook resumes if the file lets it."""
    _handover: ResumeFromLoader | None = None

    _of_a_run = ("_handover",)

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
        if is_sharded(run.trainer):
            run.use(Verifier)
        if run.is_first_fit and self._resume and self._submodule is None:
            self._handover = ResumeFromLoader(run, self._path, partial(self._read, run), strict=self._strict)
            run.on_close(lambda: setattr(self, "_handover", None))
        elif run.is_first_fit or not run.is_fit:
            run.use(Completion).suppliers.append(lambda: self._load_weights(run, self._read(run)))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not at set-up: the module's parts and its optimizers are made after that.
        run = self._run
        if not (run and run.is_first_fit):
            return
        if resolver := run.find(Resolver):
            resolver.resolve()  # Some strategies load their checkpoint only later.
        if run.load_request.path:
            return
        origin, mismatch = self._load(run)
        if run.is_global_zero:
            log.info(f"Loaded {origin} into {self._submodule or type(pl_module).__name__}.")
            if mismatch:
                warn(f"{self._path} was loaded in part. {mismatch}")

    def _read(self, run: Run) -> Any:
        if checkpointer := run.find(Checkpointer):
            checkpointer.verified = self._path
        try:
            if is_sharded(run.trainer):
                return open_on_all(run, self._path, unpickle=not self._weights_only)
            return load_on_all(run.ranks, self._path, unpickle=not self._weights_only)
        except NeedsUnpickling as error:
            advice = (
                "If you trust the file, pass `weights_only=False`. `ckpt-hooks export` takes out its weights alone."
            )
            raise NeedsUnpickling(f"{error} {advice}") from error

    def _load(self, run: Run) -> tuple[str, str]:
        """Returns what was loaded, and what did not match."""
        trainer, handover = run.trainer, self._handover
        content = handover.take_content() if handover else None
        if handover and handover.handed_over:
            if content is not None:
                warm_start.require_training_state(trainer, content, self._path)
            return self._path, handover.mismatch
        require_torch_shards(trainer, "Loading only weights with CheckpointLoader")
        if self._resume:
            refuse_sharded(trainer, "CheckpointLoader with both `submodule` and `resume=True`")
        content = self._read(run) if content is None else content
        origin = find_weights(content, self._path).origin  # The first thing that a file may lack.
        resume = self._resume and not (self._weights_suffice and warm_start.step_in(content) is None)
        if resume:
            warm_start.require_training_state(trainer, content, self._path)
        mismatch = self._load_weights(run, content)
        if resume:
            run.ranks.on_each(partial(self._load_training_state, run, content))
        return origin, mismatch

    def _load_weights(self, run: Run, content: Any) -> str:
        module, weights = run.trainer.lightning_module, find_weights(content, self._path).weights
        if is_sharded(run.trainer):
            if frozen := run.find(FrozenWeights):
                frozen.note_as_built()  # These strategies come to their checkpoint only after this.
            mismatch, keys = load_shards(run, self._submodule, weights, self._path, strict=self._strict)
        else:
            load = partial(warm_start.load_weights, module, self._submodule, weights, self._path, strict=self._strict)
            mismatch, keys = run.ranks.on_each(partial(load, check_frozen=run.is_global_zero))[0]
            warm_start.refresh_averages(run.trainer)
        if (frozen := run.find(FrozenWeights)) and not self._handover:
            frozen.count_as_built(keys, self._path)
        return mismatch

    def _load_training_state(self, run: Run, content: Any) -> None:
        run.state.restore(content, self._path)
        warm_start.load_training_state(run.trainer, content, self._path)
