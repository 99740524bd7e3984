"""One part of a rank's state. Its keys are stored in checkpoints, and must not change."""

from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt_hooks.bridge.restart import AFTER_EPOCH, Phase
from lightning_ckpt_hooks.exact_resume.data.loader_fields import LoaderFields
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.attributes import is_users
from lightning_ckpt_hooks.torch_state.submodules import uncompiled

MAX_BYTES = 1 << 30
"""The size limit for each part's tensors, summed over all ranks, since rank 0 has to hold them all."""


@dataclass
class SavedState:
    shared: dict[str, Any]
    own: dict[str, Any]
    """This rank's state, or another's if this rank is new."""
    is_new_rank: bool
    reasons: list[str]
    """Why the run will not be exact."""
    self_positioned: list[LoaderFields] = field(default_factory=list)
    """The fields of the train loaders that restored their position themselves."""

    def inexact(self, reason: str, *, first: bool = False) -> None:
        self.reasons.insert(0 if first else len(self.reasons), reason)

    def leave_to_user(self, loader: LoaderFields) -> None:
        self.self_positioned.append(loader)

    def users_generators(self) -> set[int]:
        """The ids of those loaders' generators, which we leave as they are."""
        return {each for fields in self.self_positioned for each in fields.generator_ids()}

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

    def predict_problems(self, stored: dict[str, Any]) -> list[str]:
        """At a save, the reasons why a resume is sure to be inexact, while the user can still fix them."""
        return []

    def restore(self, saved: SavedState) -> None:
        raise NotImplementedError


def owners_of(run: Run) -> dict[str, Any]:
    """The module, those of its submodules that are the user's, and the datamodule."""
    named = run.trainer.lightning_module.named_modules(prefix="model")
    modules = {uncompiled(name): each for name, each in named if is_users(type(each))}
    return {**modules, "datamodule": run.trainer.datamodule}  # type: ignore[attr-defined]
