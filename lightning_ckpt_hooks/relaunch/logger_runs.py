"""Point the Trainer's loggers at the runs that an earlier launch has logged to, before they start their own."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ckpt_hooks.bridge import loggers
from lightning_ckpt_hooks.bridge.patches import Patches
from lightning_ckpt_hooks.credentials import without_secrets
from lightning_ckpt_hooks.filesystems.locate import is_local
from lightning_ckpt_hooks.relaunch.dates import is_alike
from lightning_ckpt_hooks.relaunch.log_files import open_table, owner_of

IN_FOLDERS = "csv", "tensorboard"
_CURES = {
    "csv": "Give it a fixed `version`, or do not use it before `fit`: `log_dir`, `log_hyperparams` and `validate` do.",
    "wandb": "Give it a fixed `id`, or do not use it before `fit`: `wandb.init`, `log_hyperparams` and `validate` do.",
    "mlflow": "Give it a fixed `run_id`, or do not use it before `fit`: `run_id`, `log_hyperparams` and `validate` do.",
}
_CURES["tensorboard"] = _CURES["csv"]


def identity_of(logger: Any) -> dict[str, Any]:
    """As plain data, the run that a logger has started. It is stored."""
    kind, version = loggers.kind_of(logger), logger.version
    own: dict[str, Any] = {"kind": kind, "id": version if isinstance(version, int | str) else None}
    if kind in _CURES:
        own["names"] = loggers.given_names(logger)
    if kind in IN_FOLDERS:
        own["save_dir"] = _absolute(logger.save_dir)
    return own


def paired(own: list[Any], stored: list[dict[str, Any]]) -> list[dict[str, Any] | None]:
    """For each logger, the earlier launch's of the same kind, place and names. Dates in those do not count."""
    left, pairs = list(stored), []
    for logger in own:
        pairs.append(found := next((each for each in left if _is_like(logger, each)), None))
        if found:
            left.remove(found)
    return pairs


def go_on(logger: Any, earlier: dict[str, Any] | None, run: str, patches: Patches) -> str | None:
    """On rank 0. Returns why a logger that should go on with its earlier run cannot."""
    kind = loggers.kind_of(logger)
    if kind not in _CURES:
        is_new = earlier and earlier["id"] != identity_of(logger)["id"]
        return "Give it the id of that run, if it takes one." if is_new else None
    loggers.require_names(logger)
    given, has_started = loggers.given_id(logger), loggers.has_started(logger)
    if earlier and (given is None or loggers.is_named_for_the_job(logger)) and not has_started:
        return _in_folder(logger, earlier, run) if kind in IN_FOLDERS else _on_server(logger, earlier, patches)
    is_its_own_choice = kind in IN_FOLDERS and given == loggers.next_version(logger)
    if kind == "csv" and given is not None and not has_started:
        open_table(logger)
    if kind == "mlflow" and given is not None:
        _keep_parameters(logger, given, patches)
    if not earlier or (logger.version if has_started else given) == earlier["id"]:
        return None
    return _CURES[kind] if has_started or is_its_own_choice else None


def _in_folder(logger: Any, earlier: dict[str, Any], run: str) -> str | None:
    before, obstacle = (logger.save_dir, logger.name), "That folder has another run's logs now."
    place(logger, earlier)
    try:
        if owner_of(logger.log_dir) in (None, run):
            if earlier["kind"] == "csv":
                open_table(logger)
            return None
    except Exception as error:
        obstacle = failure(error)
    loggers.set_folder(logger, *before)
    loggers.set_id(logger, None)
    return obstacle


def failure(error: Exception) -> str:
    return f"It has failed with {type(error).__name__}: {error}"


def place(logger: Any, identity: dict[str, Any]) -> None:
    """Give a CSVLogger or a TensorBoardLogger its folder."""
    own = _absolute(logger.save_dir)
    has_other_date = own != identity["save_dir"] and is_alike(identity["save_dir"], own)
    loggers.set_folder(logger, identity["save_dir"] if has_other_date else logger.save_dir, identity["names"][0])
    loggers.set_id(logger, identity["id"])


def _on_server(logger: Any, earlier: dict[str, Any], patches: Patches) -> str | None:
    loggers.set_id(logger, earlier["id"])
    try:
        if earlier["kind"] == "mlflow":
            _keep_parameters(logger, earlier["id"], patches)
            loggers.mlflow_client(logger).update_run(earlier["id"], status="RUNNING")
        logger.experiment  # noqa: B018  It starts here, where a failure can still be made up for.
    except Exception as error:
        loggers.set_id(logger, None)
        patches.undo()
        return failure(error)
    return None


def _keep_parameters(logger: Any, run_id: str, patches: Patches) -> None:
    """MLflow refuses a new value for a parameter, as of a path or of an object's address."""
    known = loggers.mlflow_client(logger).get_run(run_id).data.params

    def log_new(log: Callable[[Any], None], params: Any) -> None:
        flat = loggers.flattened(params)
        log({key: each for key, each in flat.items() if key not in known})

    patches.set(logger, "log_hyperparams", partial(log_new, logger.log_hyperparams))


def _is_like(logger: Any, stored: dict[str, Any]) -> bool:
    if loggers.kind_of(logger) != stored["kind"]:
        return False
    return stored["kind"] not in _CURES or is_alike(str(stored["names"]), str(loggers.given_names(logger)))


def _absolute(path: str) -> str:
    return os.path.abspath(path) if is_local(path) else without_secrets(path)
