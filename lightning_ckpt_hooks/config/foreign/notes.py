"""What a foreign config asks for that is no callback's job."""

from collections.abc import Iterable
from dataclasses import dataclass

from lightning_ckpt_hooks.messages import warn


@dataclass(frozen=True)
class Note:
    subject: str
    advice: str


def give(notes: Iterable[Note]) -> None:
    """One warning for a whole config."""
    if lines := dict.fromkeys(f"\n  {each.subject}: {each.advice}." for each in notes):
        warn("These parts of the config are not done by a callback:" + "".join(lines))
