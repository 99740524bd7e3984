"""What `CheckpointLoader` does in one run."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.bridge.strategies import is_sharded, refuse_sharded, require_torch_shards
from lightning_ckpt_hooks.formats.examine import NeedsUnpickling
from lightning_ckpt_hooks.formats.state_dicts import find_weights
from lightning_ckpt_hooks.frozen.loading import FrozenLoading
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.loading import any_module, training_state, warm_start
from lightning_ckpt_hooks.loading.resolver import Resolver
from lightning_ckpt_hooks.loading.resume_from_loader import ResumeFromLoader
from lightning_ckpt_hooks.loading.verifier import Verifier
from lightning_ckpt_hooks.messages import log, warn
from lightning_ckpt_hooks.run.run import Run


@dataclass(frozen=True)
class LoaderOptions:
    path: str
    submodule: str | None
    strict: bool
    resume: bool
    weights_only: bool
    weights_suffice: bool
    """With `resume`, a file without a step count is no error, and gives its weights."""


class Loader(Transient):
    def __init__(self, run: Run, options: LoaderOptions) -> None:
        self._run, self._options, self._path = run, options, options.path
        self._resuming: ResumeFromLoader | None = None
        if is_sharded(run.trainer):
            run.use(Verifier)
        if run.is_first_fit and options.resume and options.submodule is None:
            self._resuming = ResumeFromLoader(run, options.path, self._read, strict=options.strict)
        elif run.is_first_fit or not run.is_fit:
            run.use(FrozenLoading).add_supplier(lambda: self._load_weights(self._read()))

    def load(self) -> None:
        """As the first `fit` starts, unless the Trainer has a file of its own to go on from."""
        run = self._run
        if resolver := run.find(Resolver):
            resolver.resolve()  # Some strategies load their checkpoint only later.
        if run.load_request.path:
            return
        origin, mismatch = self._load()
        if run.is_global_zero:
            log.info(f"Loaded {origin} into {self._options.submodule or type(run.trainer.lightning_module).__name__}.")
            if mismatch:
                warn(f"{self._path} was loaded in part, as `strict=False` allows. {mismatch}")

    def _read(self) -> Any:
        run, unpickle = self._run, not self._options.weights_only
        if verifier := run.find(Verifier):
            verifier.note_intact(self._path)
        try:
            return any_module.read(run, self._path, unpickle=unpickle)
        except NeedsUnpickling as error:
            advice = (
                "If you trust the file, pass `weights_only=False`. `ckpt-hooks export` takes out its weights alone."
            )
            raise NeedsUnpickling(f"{error} {advice}") from error

    def _load(self) -> tuple[str, str]:
        """Returns what was loaded, and what did not match."""
        trainer, options, resuming = self._run.trainer, self._options, self._resuming
        content = resuming.take_content() if resuming else None
        if resuming and resuming.is_lightnings:
            if content is not None:
                training_state.require_training_state(trainer, content, self._path)
            return self._path, resuming.mismatch
        require_torch_shards(trainer, "Loading only weights with CheckpointLoader")
        if options.resume:
            refuse_sharded(trainer, "CheckpointLoader with both `submodule` and `resume=True`")
        content = self._read() if content is None else content
        origin = find_weights(content, self._path).origin  # Report missing weights before other problems.
        resume = options.resume and not (options.weights_suffice and training_state.step_in(content) is None)
        if resume:
            training_state.require_training_state(trainer, content, self._path)
        mismatch = self._load_weights(content)
        if resume:
            self._run.ranks.on_each(partial(self._load_training_state, content))
        return origin, mismatch

    def _load_weights(self, content: Any) -> str:
        run, path, submodule, strict = self._run, self._path, self._options.submodule, self._options.strict
        frozen = run.find(FrozenWeights)
        if frozen and is_sharded(run.trainer):
            frozen.note_as_built()  # Sharded strategies load their checkpoint only after this.
        mismatch, keys = any_module.load(run, submodule, content, path, strict=strict)
        if not is_sharded(run.trainer):
            warm_start.refresh_averages(run.trainer)
        if frozen and not self._resuming:
            frozen.count_as_built(keys, path)
        return mismatch

    def _load_training_state(self, content: Any) -> None:
        self._run.restore_state(content, self._path)
        training_state.load_training_state(self._run.trainer, content, self._path)
