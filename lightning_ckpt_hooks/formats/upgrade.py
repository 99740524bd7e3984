"""The one place that knows what files of earlier releases lack. Everything else reads today's fields."""

import json
from typing import Any

from lightning_ckpt_hooks.formats.metadata import require_known_format

_UNKNOWN = "not stored"
"""Stands for a field that was not stored, where None is a value."""
CALLBACK_DEFAULTS = {
    "_restores_best": False,
    "_dtype": None,
    "_save_frozen": True,
    "_stop_after": None,
    "_check_finite": False,
    "_weights_only": True,
    "_enabled": True,
    "auto_insert_metric_name": True,
    "verbose": False,
    "save_last": True,
    "_auto_resume": False,
    "_on_change": "error",
    "_hang_timeout": None,
}
"""The attributes that a callback may lack in the pickled hyperparameters of an earlier release."""


def upgrade(stored: dict[str, Any], where: str) -> dict[str, Any]:
    """Our key of a checkpoint, or a file's description, with today's fields. It refuses a newer format."""
    require_known_format(stored, where)
    if "names" in stored:
        return {"diverged": None, "save": [], "line": None, **stored}
    states = {key: _callback(key.rpartition(" #")[0], each) for key, each in stored.get("callbacks", {}).items()}
    return {**stored, "callbacks": {**_last_values(stored), **states}}


def is_unknown(value: object) -> bool:
    return isinstance(value, str) and value == _UNKNOWN


def blank_mark(count: int) -> dict[str, Any]:
    """A position in a train loader, of which only the number of batches is known."""
    return {
        "count": count,
        "own_count": count,
        "own_before": _UNKNOWN,
        "fields": {name: {} for name in ("built", "saved", "constants", "dataset", "settings")},
        "trail": {},
        **dict.fromkeys(("shift", "seen", "origin", "length")),
        **dict.fromkeys(("kept", "knows_its_place", "stays"), False),
    }


def _last_values(stored: dict[str, Any]) -> dict[str, Any]:
    """Older files lack a finished run's `callback_metrics`, so use the latest monitored values."""
    return {"last values #1": stored["latest"]} if stored.get("latest") else {}


def _callback(kind: str, state: Any) -> Any:
    if kind.startswith("stopper "):
        return {"not_finite": None, **state}
    if kind.startswith("tracker "):
        return {"reports": [], "measure": None, "apart": [], **state}
    if kind == "exact resume" and "ranks" in state:
        return {"in_epoch_hooks": False, "epoch_unjudged": False, **state, "ranks": list(map(_rank, state["ranks"]))}
    return state


def _rank(own: dict[str, Any]) -> dict[str, Any]:
    return {
        **dict.fromkeys(("subsets", "limit")),
        **{name: [] for name in ("averaged_buffers", "spike_windows", "validation_passes")},
        **{name: {} for name in ("unsaved_buffers", "unset_buffers", "buffer_numbers", "own_parameters")},
        **{name: {} for name in ("buffer_views", "unmoved_views")},
        "attributes": {"prints": {}, "sums": {}},
        "module_random": "{}",
        **own,
        "module": {"rates": {}, **own["module"]},
        "metrics": {"trackers": {}, "dtypes": {}, "unjudged": [], **own["metrics"]},
        "data": {"length": _UNKNOWN, **own["data"], "cursors": list(map(_mark, own["data"]["cursors"]))},
    }


def _mark(mark: dict[str, Any]) -> dict[str, Any]:
    start = json.dumps({"before_last": None, **json.loads(mark["start"])})
    return {**blank_mark(mark["count"]), **mark, "start": start}
