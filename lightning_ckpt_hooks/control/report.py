"""`ckpt-hooks status`: one look at a run and its folder."""

import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from lightning_ckpt_hooks.control import liveness
from lightning_ckpt_hooks.control.status_file import Status
from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.messages import as_age, as_size


def print_status(store: Store, list_files: Callable[[], list[dict[str, Any]]], *, as_json: bool) -> None:
    """`list_files` gives the rows of `ckpt-hooks ls --json`."""
    status = without_secrets(_status(liveness.look(store), list_files()))
    if as_json:
        print(json.dumps(status, indent=2))
    else:
        print("\n".join(f"{label:10}{text}" for label, text in _lines(status)))


def _status(posted: Status | None, rows: list[dict[str, Any]]) -> dict[str, Any]:
    latest = next((row for row in rows if row["latest"]), None)
    saved_step = posted.saved_step if posted else 0
    if any(row["damaged"] and row["step"] == saved_step for row in rows):
        saved_step = min(latest["step"], saved_step) if latest and latest["resumable"] else 0
    return {
        "running": bool(posted and posted.running),
        **{key: getattr(posted, key, None) for key in ("host", "pid", "epoch", "step")},
        "heard_seconds_ago": posted and max(round(time.time() - posted.posted), 0),
        "latest": latest,
        "best": [row for row in rows if row["best"]],
        "unsaved_steps": posted and max(posted.step - saved_step, 0),
        "saves": posted.saves if posted else [],
        "mirrors": posted.mirrors if posted else [],
        **{fault: [row["path"] for row in rows if row[fault]] for fault in ("diverged", "damaged")},
    }


def _lines(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    step, unsaved, silence = status["step"], status["unsaved_steps"], status["heard_seconds_ago"]
    is_current = status["running"] and silence < liveness.ANSWER_SECONDS
    if is_current:
        yield "Run", f"live at step {step}, epoch {status['epoch']} (process {status['pid']} on {status['host']})"
    else:
        heard = "" if step is None else f", last heard of at step {step}, {as_age(silence)} ago"
        yield "Run", ("live but silent" if status["running"] else "not live") + heard
    yield "Latest", _file(status["latest"]) if status["latest"] else "no checkpoint yet"
    for row in status["best"]:
        yield "Best", f"{_file(row)}, {row['monitor']} {row['score']:.6g}"
    if status["running"] or unsaved:
        yield "Unsaved", f"a kill would lose {unsaved} steps" if is_current else f"{unsaved} steps or more"
    for save in status["saves"]:
        cost = f"training lost {save['stall_seconds']:.3f} s, committed after {save['commit_seconds']:.3f} s"
        yield "Saved", f"{os.path.basename(save['path'])}, {as_size(save['size'])}: {cost}"
    for mirror in status["mirrors"]:
        lag = f"lacks {len(mirror['missing'])} files, and is {mirror['steps_behind']} steps behind"
        error = f". Its last error: {mirror['error']}" if mirror["error"] else ""
        yield "Mirror", f"{mirror['url']} {lag if mirror['missing'] else 'is up to date'}{error}"
    for fault in "diverged", "damaged":
        for path in status[fault]:
            yield fault.capitalize(), os.path.basename(path)


def _file(row: dict[str, Any]) -> str:
    age = "" if row["age_seconds"] is None else f", {as_age(row['age_seconds'])} old"
    return f"{os.path.basename(row['path'])}, step {row['step']}{age}"
