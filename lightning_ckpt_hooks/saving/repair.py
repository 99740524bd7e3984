"""At a launch: finish a save that a kill has interrupted, and make up for what was damaged or deleted since."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_ckpt_hooks.directory.commit import Commit
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.last import LastName
from lightning_ckpt_hooks.directory.recovery import recover, take_back
from lightning_ckpt_hooks.directory.retention import Keep, KeepBest
from lightning_ckpt_hooks.formats.examine import NeedsUnpickling
from lightning_ckpt_hooks.formats.left_out import note_in
from lightning_ckpt_hooks.formats.weights import load
from lightning_ckpt_hooks.frozen.saving import FrozenWeights
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.savers.base import Saver


def repair(
    run: Run, folder_of: dict[Saver, Folder], keeps_in: Callable[[Folder], dict[str, Keep]], lasts: Iterable[LastName]
) -> None:
    """On rank 0, once the folders are open."""
    state, commit, folders = run.state, Commit(), list(dict.fromkeys(folder_of.values()))

    def expects(folder: Folder, owner: str) -> bool:
        return any(owner.startswith(saver.owner) for saver, own in folder_of.items() if own is folder)

    recovered = recover(folders, expects, [state.source], partial(_stripped, run)) if state.interrupted else []
    recovered += take_back(folders, keeps_in)
    for folder in folders:
        _verify_best_files(folder, keeps_in(folder))
    for last in lasts:
        last.catch_up()
    for folder, obsolete in recovered:
        commit.prune(folder, obsolete)
    for folder in folders:
        folder.end_recovery(state.highest_order)
    for message in commit.warnings:
        warn(message)


def _verify_best_files(folder: Folder, keeps: dict[str, Keep]) -> None:
    """Down to the first whole one of each ranking. A damaged file must not set the bar, or push a whole one out."""
    for owner, keep in keeps.items():
        if isinstance(keep, KeepBest):
            for kind in folder.kinds(owner):
                any(map(folder.verify, folder.series(owner, kind.measure).by_rank))


def _stripped(run: Run, path: str) -> dict[str, Any] | None:
    """A whole file's content without its frozen weights, if it has any."""
    if frozen := run.find(FrozenWeights):
        with suppress(NeedsUnpickling):
            whole = load(path)
            if not note_in(whole) and note_in(stripped := frozen.strip_checkpoint(whole, {})):
                return stripped
    return None
