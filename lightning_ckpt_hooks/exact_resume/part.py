"""One part of a rank's state. Its keys are stored in checkpoints, and must not change."""

from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt_hooks.bridge.restart import AFTER_EPOCH, Phase
from lightning_ckpt_hooks.exact_resume.data.loader_fields import LoaderFields
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.attributes import is_users
from lightning_ckpt_hooks.torch_state.submodules import uncompiled

MAX_BYTES = 1 << 30
"""For gradients, and for buffers, over all ranks: rank 0 has to hold them all."""


@dataclass
class SavedState:
    shared: dict[str, Any]
    own: dict[str, Any]
    """This rank's state, or another's if this rank is new."""
    is_new_rank: bool
    reasons: list[str]
    """Why the run will not be exact."""
    by_itself: list[LoaderFields] = field(default_factory=list)
    """Of the train loaders that have gone on without our help."""

    def inexact(self, reason: str, *, first: bool = False) -> None:
        self.reasons.insert(0 if first else len(self.reasons), reason)

    def leave_to_user(self, loader: LoaderFields) -> None:
        self.by_itself.append(loader)

    def users_generators(self) -> set[int]:
        """The ids of those loaders' generators, which we leave as they are."""
        return {each for fields in self.by_itself for each in fields.generator_ids()}

    @property
    def after_epoch(self) -> bool:
        return self.shared["phase"] in AFTER_EPOCH


class ResumePart:
    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        """This runs before each validation too, so work that only a save needs belongs in `to_stored`."""
        raise NotImplementedError

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        """The keys whose stored form differs from the captured one."""
        return {}

    def foresee(self, stored: dict[str, Any]) -> list[str]:
        """At a save, what is sure to differ after a resume, and that the user can still mend."""
        return []

    def restore(self, saved: SavedState) -> None:
        raise NotImplementedError


def owners_of(run: Run) -> dict[str, Any]:
    """The module, those of its submodules that are the user's, and the datamodule."""
    named = run.trainer.lightning_module.named_modules(prefix="model")
    modules = {uncompiled(name): each for name, each in named if is_users(type(each))}
    return {**modules, "datamodule": run.trainer.datamodule}  # type: ignore[attr-defined]
