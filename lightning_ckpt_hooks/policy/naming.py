"""File names from Lightning's template syntax."""

import itertools
import re
import string
from collections.abc import Callable, Iterator, Mapping

from lightning_ckpt_hooks.policy import arguments

_MAX_STEM_BYTES = 200  # Most file systems allow 255, and a temporary name adds some.
_TRIED_IN_TURN = 64


def safe(name: str) -> str:
    """`name` as a visible file name that cannot leave its folder on any system."""
    name = re.sub(r'^\.|[/\\:*?"<>|\[\]\x00-\x1f]', "_", name)
    return name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")


def _version(stem: str, suffix: str, number: int) -> str:
    return f"{stem}-v{number}{suffix}" if number else stem + suffix


def versions(stem: str, suffix: str) -> Iterator[str]:
    return (_version(stem, suffix, number) for number in itertools.count())


def free_name(stem: str, suffix: str, is_free: Callable[[str], bool]) -> str:
    """The first free version of a name. After many taken ones, the end of the run is found by binary search."""
    for name in itertools.islice(versions(stem, suffix), _TRIED_IN_TURN):
        if is_free(name):
            return name
    taken, free = _TRIED_IN_TURN - 1, _TRIED_IN_TURN
    while not is_free(_version(stem, suffix, free)):
        taken, free = free, 2 * free
    while free - taken > 1:
        middle = (taken + free) // 2
        taken, free = (taken, middle) if is_free(_version(stem, suffix, middle)) else (middle, free)
    return _version(stem, suffix, free)


class Template:
    """`{epoch}-{val/acc:.2f}` gives `epoch=3-val_acc=0.93`, or `3-0.93` if it is not `labelled`."""

    def __init__(self, template: str, *, labelled: bool = True, score: str | None = None) -> None:
        """`score` names a metric to put at the end. It may hold any character, so it is not parsed."""
        self._labelled = labelled
        stem = arguments.text("filename", template).removesuffix(".ckpt")
        try:
            self._parts = list(string.Formatter().parse(stem))
            sizes = (int(digits) for _, _, spec, _ in self._parts for digits in re.findall(r"\d+", spec or ""))
            if any(size > _MAX_STEM_BYTES for size in sizes):
                raise ValueError(f"a field is wider than {_MAX_STEM_BYTES} characters")
            example = self.render(0, 0, {name: 0.0 for _, name, _, _ in self._parts if name})
        except ValueError as error:
            raise ValueError(f"`filename` {template!r} is not a valid template: {error}.") from None
        if any(re.search(r"[/\\]", literal) for literal, *_ in self._parts):
            raise ValueError(f"`filename` {template!r} names a folder. Put that in `dirpath`.")
        if example in ("", "last"):
            raise ValueError(f"`filename` cannot be {template!r}: a file needs a name, and last.ckpt is taken.")
        self.metrics = {name for _, name, _, _ in self._parts if name} - {"epoch", "step"}
        if score is not None:
            self._parts.append(("-", score, ".4f", None))

    def render(self, epoch: int, step: int, values: Mapping[str, float]) -> str:
        known = {**values, "epoch": epoch, "step": step}
        stem = ""
        for literal, name, spec, _ in self._parts:
            stem += literal
            if name == "":
                raise ValueError("a field has no name")
            if name is not None:
                value = known.get(name, 0)  # As Lightning does for a metric that has no value yet.
                if spec and spec.endswith("d") and isinstance(value, float):
                    spec = spec[:-1] + ".0f"
                stem += (f"{name}=" if self._labelled and not literal.endswith("=") else "") + format(value, spec or "")
        return safe(stem)
