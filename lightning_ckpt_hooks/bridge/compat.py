"""Which Lightning this is, and whether it has the private names that we count on."""

import importlib
import operator
from functools import cache
from typing import Any

import lightning
from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.packages import PACKAGES
from lightning_ckpt_hooks.messages import warn

NEWEST_TESTED = 2, 6
_ADVICE = "Upgrade lightning-ckpt-hooks, or use Lightning 2.5 or 2.6."


def package_of(trainer: Trainer) -> Any:
    return next(package for package in PACKAGES if isinstance(trainer, package.Trainer))


def lightning_classes(path: str) -> tuple[Any, ...]:
    """A class from each package, such as "callbacks.EarlyStopping". Empty if this version lacks it."""
    module, _, name = path.rpartition(".")
    modules = (importlib.import_module(f"{package.__name__}.{module}") for package in PACKAGES)
    return tuple(getattr(each, name) for each in modules if hasattr(each, name))


def version_of(target: object) -> str:
    """The version of the package that an object of Lightning's comes from."""
    standalone = any(kind.__module__.startswith("pytorch_lightning") for kind in type(target).__mro__)
    return str((PACKAGES[1] if standalone else lightning).__version__)


def unsupported(target: object, reason: str) -> RuntimeError:
    return RuntimeError(f"lightning-ckpt-hooks does not work with Lightning {version_of(target)}, {reason}. {_ADVICE}")


def require(target: object, names: str) -> None:
    """Fail unless `target` has these attributes, which are dotted paths with spaces between."""
    for name in names.split():
        try:
            operator.attrgetter(name)(target)
        except AttributeError:
            owner = target if isinstance(target, type) else type(target)
            raise unsupported(target, f"which has no `{owner.__name__}.{name}`") from None


@cache
def warn_if_untested(version: str) -> None:
    if tuple(int(number) for number in version.split(".")[:2]) > NEWEST_TESTED:
        warn(
            f"lightning-ckpt-hooks has not been tested with Lightning {version}. It wraps methods of "
            f"Lightning's loops, whose order may have changed. {_ADVICE}"
        )
