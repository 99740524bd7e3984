"""What `weights_only=True` may load beside tensors: types that hyperparameters commonly hold, and that run no code."""

import argparse
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
import torch

from lightning_ckpt_hooks.formats.earlier_callbacks import PACKAGE, reading_earlier_callbacks
from lightning_ckpt_hooks.formats.skim import Inert
from lightning_ckpt_hooks.formats.tensors_only import has_stand_in

_STANDARD = (
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, fractions.Fraction, frozenset, slice),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
)
_OF_LOADED_MODULES = {
    "omegaconf": "DictConfig ListConfig",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.nodes": "AnyNode BooleanNode BytesNode FloatNode IntegerNode PathNode StringNode",
}


def _inert_types() -> list[Any]:
    # NumPy 1 and 2 pickle the functions that rebuild an array and a scalar under different modules.
    functions: Any = np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]
    rebuilders = [
        (each, f"numpy.{core}.multiarray.{each.__name__}") for each in functions for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}
    found = [*_STANDARD, (range, "builtins.range"), np.ndarray, np.dtype, *rebuilders, *dtypes]
    found += [torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer]  # Of a lazy layer that has not run.
    if "omegaconf" in sys.modules:  # Its nodes name these as their types, and have an empty defaultdict.
        found += [Any, dict, list, int, str, float, bool, collections.defaultdict]
        for module, names in _OF_LOADED_MODULES.items():
            found += [getattr(sys.modules[module], n) for n in names.split() if hasattr(sys.modules[module], n)]
    if "lightning" in sys.modules or "pytorch_lightning" in sys.modules:  # Our callbacks pickle as plain arguments.
        found += [getattr(sys.modules[PACKAGE], name) for name in sys.modules[PACKAGE].__all__ if name[0].isupper()]
    return found


@contextmanager
def allowing_inert_types() -> Iterator[None]:
    allowed = torch.serialization.get_safe_globals()  # `safe_globals` would remove the user's own on exit.
    with (
        torch.serialization.safe_globals([each for each in _inert_types() if each not in allowed]),
        reading_earlier_callbacks(),
    ):
        yield


def load_but_for(keys: Collection[str], stream: Callable[[], IO[bytes]]) -> dict[str, Any] | None:
    """A checkpoint in which only these keys hold types that are not allowed, with stand-ins for those. Else None."""
    with suppress(pickle.UnpicklingError, ValueError, RuntimeError):
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(stream()):
            stand_ins: list[Any] = [(_stand_in_for(name), name) for name in names]
            # An array of objects holds only what this load could make anyway, and the pickle does not name its type.
            with torch.serialization.safe_globals([*stand_ins, *(type(np.dtype(code)) for code in "OMmV")]):
                checkpoint: dict[str, Any] = torch.load(stream(), map_location="cpu", weights_only=True)
            if not has_stand_in([each for key, each in checkpoint.items() if key not in keys]):
                return checkpoint
    return None


def _stand_in_for(name: str) -> type:
    """torch adds items only to plain dicts and lists, so one of those with an `Inert` in it stands for a container."""
    module, _, own_name = name.rpartition(".")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(own_name)
    if not (isinstance(kind, type) and issubclass(kind, dict | list | collections.deque)):
        return Inert
    make = (lambda: collections.OrderedDict({Inert: None})) if issubclass(kind, dict) else (lambda: [Inert])
    return type("Container", (), {"__new__": lambda *args, **kwargs: make()})


class _WithoutTensors(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (complex, ()) if isinstance(value, torch.Tensor) else NotImplemented


_PLAIN = {str, int, float, bool, type(None), torch.Tensor}


def _pruned(node: Any, depth: int = 5) -> Any:
    """Drop the tensors and dicts of tensors. They are most of a checkpoint, and the unpickler is slow."""
    if depth and type(node) is list:
        return [_pruned(each, depth - 1) for each in node if type(each) is not int]
    if depth and type(node) in (dict, collections.OrderedDict):
        if {*map(type, node), *map(type, node.values())} <= _PLAIN:
            return {}
        items = (
            (k, _pruned(v, depth - 1))
            for k, v in node.items()
            if type(v) is not torch.Tensor or type(k) not in (str, int)
        )
        return {key: value for key, value in items if type(value) is not dict or value or type(key) not in (str, int)}
    return node


def why_unloadable(content: Any, *, weights_only: bool | None) -> str | None:
    """What in `content` would make `torch.load` refuse its file, if anything. This copies no tensor."""
    skeleton = io.BytesIO()
    try:
        torch.save(
            _pruned(content), skeleton, pickle_module=types.SimpleNamespace(Pickler=_WithoutTensors, __name__="pickle")
        )
    except Exception:
        return None  # The write will report what cannot be pickled.
    with allowing_inert_types():
        try:
            torch.load(io.BytesIO(skeleton.getvalue()), weights_only=weights_only)
        except pickle.UnpicklingError as error:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(skeleton.getvalue()))
            return ", ".join(sorted(names)) or refusal_in(error)
        except Exception:
            return None  # This check is advisory, and must not end the run.
    return None


def refusal_in(error: pickle.UnpicklingError) -> str:
    """The line of torch's long message that names the cause."""
    lines = [line.strip() for line in str(error).partition("WeightsUnpickler error:")[2].splitlines()]
    return next(filter(None, lines), str(error))
