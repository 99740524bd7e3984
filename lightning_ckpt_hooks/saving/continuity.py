"""Which run, and which of its branches, a launch goes on with. What its folders and their mirrors hold decides it."""

from collections.abc import Collection

from lightning_ckpt_hooks.directory.branching import latest_line, passed_by
from lightning_ckpt_hooks.directory.folder import Folder
from lightning_ckpt_hooks.directory.lineage import branched
from lightning_ckpt_hooks.directory.scanning import scan, unfinished_run
from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.formats.metadata import LAST, Line
from lightning_ckpt_hooks.messages import listed, log, warn
from lightning_ckpt_hooks.mirror.mirrors import Mirrors
from lightning_ckpt_hooks.run.run import Run


def choose_run(run: Run, stores: Collection[Store]) -> None:
    """All ranks call this, before the folders are opened."""
    state, mirrors = run.state, run.use(Mirrors)

    def unfinished_runs() -> list[str]:
        return list(filter(None, map(unfinished_run, (*stores, *mirrors.reachable(stores)))))

    def has_files() -> bool:
        entries = (each for store in (*stores, *mirrors.reachable(stores)) for each in scan(store).values())
        return any(each.run == state.id and not each.guest for each in entries)

    unfinished = run.ranks.on_rank_zero(unfinished_runs)
    if unfinished and run.is_first_fit and run.load_request.alias == "last" and not state.source:
        state.adopt(unfinished[0])  # That attempt was killed before its first resumable file.
    if _named_file(run) and state.id not in unfinished:
        # Several runs may start from one file, and each must be able to tell its files from the others'.
        state.adopt(state.id if run.ranks.on_rank_zero(has_files) else state.launch_id)
    state.note_unfinished(unfinished)


def choose_line(run: Run, folders: list[Folder], mirrors: list[Folder]) -> Line:
    """On rank 0, once they have been read."""
    state, step, named = run.state, run.trainer.global_step, _named_file(run)
    line = state.line if state.source else latest_line(folders + mirrors)
    later = passed_by(folders, mirrors, line, step, named, any_kind=bool(named) and not state.interrupted)
    if later and named:
        names = listed(sorted({each.name for each in later} - {LAST}), limit=3)
        log.info(f"This is a new branch, which `keep_last` applies to from now on. It leaves {names} to you.")
    return branched(line, step, state.next_order()) if later else line


def warn_of_earlier_run(run: Run, places: list[Folder]) -> None:
    used = [folder.store.url for folder in places if folder.entries]
    if used and run.trainer.global_step == 0 and not (run.state.source or run.state.interrupted):
        how = '`ckpt_path="last"` to `fit`, or `auto_resume=True` to IntervalCheckpoint'
        advice = "" if run.load_request.alias else f" To go on from them, pass {how}."
        warn(
            f"{' and '.join(used)} holds files of an earlier run. This run starts afresh and leaves them alone.{advice}"
        )


def _named_file(run: Run) -> str:
    """The file that this launch goes on from, if the user has chosen it."""
    return "" if run.load_request.alias == "last" else run.state.source
