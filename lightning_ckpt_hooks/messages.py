"""How the package talks to its user."""

import difflib
import logging
import re
import sys
import warnings
from collections.abc import Iterable

from lightning_ckpt_hooks.credentials import clear_record, without_secrets

log = logging.getLogger("lightning_ckpt_hooks")


def show(line: str) -> None:
    """Print one line above any progress bar."""
    from tqdm import tqdm  # Deferred, so that `ckpt-hooks ls` starts quickly.

    # Rich's bar redirects sys.stdout, so this serves both kinds of bar.
    tqdm.write(without_secrets(line), file=sys.stdout)
    sys.stdout.flush()


def warn(message: str) -> None:
    warnings.warn(without_secrets(message), stacklevel=2)


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    typed, by_folded = _folded(str(word)), {_folded(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(typed, by_folded, n=1, cutoff=0.75)
    nearest += [each for each in by_folded if _is_part(typed, each) or _is_part(each, typed)]
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def _folded(name: str) -> str:
    return re.sub(r"[-_./]", "/", name.casefold())


def _is_part(short: str, long: str) -> bool:
    """As "val/acc" is of "val/accuracy", and "loss" of "val/loss"."""
    return len(short) > 2 and (long.startswith(short) or long.endswith(f"/{short}"))


def listed(names: Iterable[object], limit: int = 40) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return (", ".join(quoted[:limit]) or "none") + more


def as_size(size: float) -> str:
    return _in_units(size, "TB", B=1000, kB=1000, MB=1000, GB=1000)


def as_age(seconds: float) -> str:
    return _in_units(seconds, "d", s=60, min=60, h=24)


def _in_units(amount: float, largest: str, **limits: int) -> str:
    unit = largest
    for name, limit in limits.items():
        if amount < limit:
            unit = name
            break
        amount /= limit
    return f"{amount:.{1 if amount < 10 and amount % 1 else 0}f} {unit}"


class _Console(logging.Handler):
    """Shows our messages unless the application's own logging already reaches the console."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logging.getLogger().handlers if log.propagate else []
        if not any(getattr(each, "stream", None) in (sys.stdout, sys.stderr) for each in handlers):
            show(record.getMessage())


log.addFilter(clear_record)
log.addHandler(_Console())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
