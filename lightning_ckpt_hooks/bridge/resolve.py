"""What `ckpt_path="last"` and `ckpt_path="best"` mean, and the check of any file that a Trainer loads.

Lightning picks "last" by modification time and "best" from the first checkpoint callback, before any
callback is set up. So its choice is wrapped for all Trainers, and left alone for those without our savers.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from lightning_ckpt_hooks.bridge.compat import builtin_callbacks, is_ours, wrap_class
from lightning_ckpt_hooks.bridge.saving import is_delegated
from lightning_ckpt_hooks.distributed.ranks import Ranks
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.storage import catalog
from lightning_ckpt_hooks.storage.catalog import Choice, Located
from lightning_ckpt_hooks.storage.formats.examine import require_intact
from lightning_ckpt_hooks.storage.stores.local import LocalStore
from lightning_ckpt_hooks.storage.stores.locate import split, store_at


@dataclass
class _Outcome:
    """What this rank found. It is compared with the others' at set-up, when there is a process group."""

    path: Any = None
    choice: Choice = field(default_factory=Choice)
    notice: str | None = None
    error: Exception | None = None


_outcomes: "weakref.WeakKeyDictionary[Any, _Outcome]" = weakref.WeakKeyDictionary()


def agree(trainer: Any, ranks: Ranks) -> tuple[bool, set[str]]:
    """Whether a checkpoint is being loaded, and the damaged files that were passed over."""
    outcome = _outcomes.pop(trainer, None) or _Outcome(
        trainer.ckpt_path if trainer._checkpoint_connector._user_managed else None
    )

    def report() -> tuple[Any, str]:
        if outcome.error:
            raise outcome.error
        found = outcome.choice.found
        return (found[1].order, found[1].step) if found else bool(outcome.path), str(outcome.path or "nothing")

    reports = ranks.on_each(report)
    for rank, (identity, path) in enumerate(reports):
        if identity != reports[0][0]:
            raise RuntimeError(
                f"The ranks would load different checkpoints: rank 0 found {reports[0][1]}, and rank {rank} "
                f"found {path}. All ranks must see the same folder."
            )
    if ranks.is_global_zero:
        outcome.choice.warn()
        if outcome.notice:
            warn(outcome.notice)
    return bool(outcome.path), set(outcome.choice.skipped)


def _parse(original: Any, connector: Any, fn: Any, path: Any, model_provided: bool, model_connected: bool) -> Any:
    trainer = connector.trainer
    alias = "best" if path is None and model_connected and not model_provided else path
    callbacks = _callbacks(trainer) if alias else trainer.callbacks
    savers = [each for each in callbacks if is_ours(each) and each._is_checkpoint]
    outcome = _Outcome()
    try:
        if savers and alias == "last":
            outcome = _last(trainer, savers, callbacks, resumable=fn == "fit")
        elif savers and alias == "best":
            outcome = _best(trainer, savers, callbacks)
        else:
            outcome.path = original(connector, fn, path, model_provided=model_provided, model_connected=model_connected)
        if savers and outcome.path and not outcome.choice.found:
            outcome.choice = _check(trainer, outcome.path)
    except Exception as error:
        if not savers or trainer.world_size == 1:
            raise
        outcome = _Outcome(error=error)  # Raised here, it would leave the other ranks waiting for this one.
    _outcomes[trainer] = _Outcome(outcome.path) if not savers else outcome
    return outcome.path


def _callbacks(trainer: Any) -> list[Any]:
    """The callbacks that the Trainer will have. It asks the module for its own only later."""
    added = trainer.lightning_module.configure_callbacks() or []
    added = list(added) if isinstance(added, list | tuple) else [added]
    kept = [old for old in trainer.callbacks if not any(isinstance(new, type(old)) for new in added)]
    return kept + added


def _locate(path: Any) -> Located | None:
    store, name = split(path)
    stat = store.stat(name)
    entry = catalog.entry_for(store, name, stat) if stat else None
    return (store, entry) if entry else None


def _last(trainer: Any, savers: list[Any], callbacks: list[Any], *, resumable: bool) -> _Outcome:
    stores = {store.identity: store for store in (store_at(saver._dirpath_in(trainer)) for saver in savers)}
    found = {
        store.path(entry.name): (store, entry) for store in stores.values() for entry in catalog.scan(store).values()
    }
    others = [each.ckpt_path for each in builtin_callbacks(callbacks, "OnExceptionCheckpoint")]
    others += [
        path
        for each in builtin_callbacks(callbacks, "ModelCheckpoint")
        for path in each._find_last_checkpoints(trainer)
    ]
    found.update({path: located for path in others if path not in found and (located := _locate(path))})
    choice = catalog.first_intact(catalog.newest_first(found.values(), resumable=resumable))
    outcome = _Outcome(choice.path, choice)
    folders = " and ".join(store.url for store in stores.values())
    if choice.path is None and not resumable:
        raise ValueError(f'`ckpt_path="last"` found no checkpoint in {folders}.')
    if choice.path is None and any(entry.is_checkpoint for _, entry in found.values()):
        outcome.notice = f"No checkpoint in {folders} has the optimizer state to resume from. Starting afresh."
    return outcome


def _best(trainer: Any, savers: list[Any], callbacks: list[Any]) -> _Outcome:
    ranking = [saver for saver in savers if saver.monitor]
    if not ranking:
        for other in builtin_callbacks(callbacks, "ModelCheckpoint"):
            if other.monitor and other.best_model_path:
                return _Outcome(other.best_model_path)
        return _last(trainer, savers, callbacks, resumable=False)  # As in Lightning, without a monitor.
    saver = ranking[0]
    store = store_at(saver._dirpath_in(trainer))
    entries = [each for each in catalog.scan(store).values() if each.mode in (None, saver.mode)]
    choice = catalog.choose_best(store, entries, saver.monitor, saver._run_id)
    if choice.found is None:
        cause = "`fast_dev_run` saves none" if trainer.fast_dev_run else "this run has saved none"
        raise ValueError(f'`ckpt_path="best"` found no checkpoint ranked by {saver.monitor!r} in {store.url}: {cause}.')
    saver._show_best(choice.path, choice.found[1].score)
    return _Outcome(choice.path, choice)


def _check(trainer: Any, path: Any) -> Choice:
    """Verify a file that was asked for by name, if it is in a format that we can verify."""
    if str(path).startswith(("http://", "https://")):
        return Choice()
    store, name = split(path)
    stat = store.stat(name)
    if stat is None or stat.is_folder:
        return Choice()
    with store.open(name) as stream:
        if is_delegated(trainer) and stream.read(2) != b"PK":  # A plugin's own format.
            return Choice()
    require_intact(store, name)
    return Choice(_locate(path))


def _save_apart(original: Any, trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning may write into an existing file, which would change it under its other names too."""
    if trainer.is_global_zero and any(is_ours(each) and each._is_checkpoint for each in trainer.callbacks):
        store, name = split(filepath)
        if isinstance(store, LocalStore):
            store.detach(name)
    original(trainer, filepath, *args, **kwargs)


wrap_class("trainer.connectors.checkpoint_connector", "_CheckpointConnector._parse_ckpt_path", _parse)
wrap_class("trainer.trainer", "Trainer.save_checkpoint", _save_apart)
