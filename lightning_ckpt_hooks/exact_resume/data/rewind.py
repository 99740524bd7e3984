"""Restore one train loader to its saved position."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_ckpt_hooks import pulse
from lightning_ckpt_hooks.exact_resume.data.catching_up import CatchUp
from lightning_ckpt_hooks.exact_resume.data.cursor import Cursor
from lightning_ckpt_hooks.exact_resume.data.fingerprint_log import FingerprintLog
from lightning_ckpt_hooks.exact_resume.data.loader_pass import Pass
from lightning_ckpt_hooks.exact_resume.data.users_code import reads_progress
from lightning_ckpt_hooks.exact_resume.data.worker_draws import WorkerDraws
from lightning_ckpt_hooks.formats.upgrade import is_unknown
from lightning_ckpt_hooks.messages import listed
from lightning_ckpt_hooks.torch_state import random_state
from lightning_ckpt_hooks.torch_state.data_libraries import end_restoring, forget_loaded_state, has_shuffle_buffer
from lightning_ckpt_hooks.torch_state.loader_parts import is_from, set_warm, with_fields
from lightning_ckpt_hooks.torch_state.skipping import END, has_indices, rest_of

SHARED_STREAM = (
    "the train loader's stream goes on from one epoch into the next, and a new process starts it again. Save its "
    "position in the datamodule's `state_dict`, or train it as one epoch with `max_steps`"
)
_LOST_BUFFER = "a shuffled Hugging Face dataset leaves its buffer out of its state, so this epoch lacks those samples"


class Rewind:
    """Made once the user's own `load_state_dict` and `on_load_checkpoint` have run."""

    def __init__(self, cursor: Cursor, mark: dict[str, Any], reasons: list[str], *, built_by_step: bool) -> None:
        """`built_by_step` is whether `train_dataloader` reads how far the Trainer is."""
        self._cursor, self._loader, self._fields = cursor, cursor.loader, cursor.fields
        self._mark, self._reasons, self._built_by_step = mark, reasons, built_by_step
        self._stored = mark["fields"]
        self._fields.find_holders()
        cursor.set_knows_its_place(mark["knows_its_place"] or self._fields.has_other_constants(self._stored))
        self._random = cursor.random_state()
        self.draws = WorkerDraws()
        self.positions_itself = False

    def to_epoch_end(self, *, warm: bool) -> None:
        """Leave the loader as it was between two epochs. Lightning makes the next iterator."""
        cursor, loader, mark = self._cursor, self._loader, self._mark
        cursor.go_on_with(Pass(start=mark["start"], own_before=mark["own"]), mark["origin"], self._see_next_epoch)
        self.finish()
        with self.draws.watching(loader, warm):
            self._end_epoch_with(mark["own"])
            if not cursor.is_stateful and is_from(loader, "torchdata") and hasattr(loader, "state_dict"):
                iter(loader)  # Or Lightning's call of `state_dict` would make the next epoch's iterator.
            self._start_workers(warm)

    def _see_next_epoch(self, fingerprints: FingerprintLog) -> None:
        mark = self._mark
        origin, is_cut = mark["origin"], not mark["exhausted"] and mark["count"] != mark["length"]
        had_moved_on = origin is not None and not has_indices(self._loader) and mark["trail"]["first"] != origin
        if is_cut and (mark["kept"] or had_moved_on) and fingerprints.first == origin:
            self._reasons.append(SHARED_STREAM)

    def into_epoch(self, random_at_save: dict[str, Any], on_skipped: Callable[[], object], *, replay: bool) -> None:
        cursor, loader, mark = self._cursor, self._loader, self._mark
        fingerprints = mark["trail"]
        self._pass = Pass(
            start=mark["start"],
            fields={name: self._stored.get(name, {}) for name in ("at_iter", "at_first", "after_first")},
            fingerprints=FingerprintLog(fingerprints.get("first"), mark["count"], fingerprints.get("last")),
            count=mark["count"],
            exhausted=mark["exhausted"],
            before_last=mark["start"]["before_last"],
            length=mark["length"],
            own_before=mark["own_before"],
            shift=mark["shift"] if cursor.order else None,
            older_iterators=self._fields.iterators(),
        )
        cursor.go_on_with(self._pass, mark["origin"])
        if mark["exhausted"]:
            return
        loses_buffer = has_shuffle_buffer(loader)
        # A loader with a state of its own can be replayed only from that with which it began the epoch.
        is_stateless = has_indices(loader) and not hasattr(loader.dataset, "state_dict")
        replays = (replay or loses_buffer) and (is_stateless or not is_unknown(mark["own_before"]))
        if mark["own"] is not None and cursor.is_stateful and not replays:
            self._by_own_state()
            self._reasons += [_LOST_BUFFER] if loses_buffer and mark["count"] else []
            return
        if replays and (loses_buffer or cursor.is_stateful):
            forget_loaded_state(loader)
            self._end_epoch_with(None if is_stateless else self._pass.own_before)
        may_be_moved = bool(fingerprints) and not (cursor.is_stateful or loses_buffer)
        self._catch_up(may_be_moved and self._was_moved(random_at_save), on_skipped, replay=replay)

    def finish(self) -> None:
        """Call this once the batch that Lightning reads ahead is read."""
        if not self.positions_itself:
            self._fields.find_holders()
            self._fields.rewind(self._stored, "saved", earlier="at_first")

    def report_lost_state(self, by_hooks: set[str], *, after_epoch: bool) -> None:
        if not self.positions_itself and (lost := self._fields.lost(self._stored, by_hooks, after_epoch=after_epoch)):
            self._reasons.append(
                f"training has changed {listed(lost, limit=3)} in the train loader, which no checkpoint holds. Make it "
                "anew from the epoch's number, or save it in the datamodule's `state_dict`"
            )

    @cached_property
    def was_told_its_place(self) -> bool:
        """Whether the user's code positions the loader, by a constructor argument or from the Trainer's progress."""
        if self._built_by_step or self._cursor.knows_its_place:
            return True
        return reads_progress(self._fields.iterated)

    def was_restored(self) -> bool:
        return self._fields.was_restored(self._stored, "after_first" if self._mark["count"] > 1 else "at_iter")

    def _was_moved(self, random_at_save: dict[str, Any]) -> bool:
        """Whether the user's code has restored the position, so that we must not.

        Reading a sampler has no side effects, so for a map-style loader we try our own skip first.
        """
        if self.was_restored() and not has_indices(self._loader):
            return True
        now, at_start, at_save = (
            {random_state.encode(each) for each in state.get("held", {}).values()}
            for state in (self._random.get(), self._mark["start"]["at_iter"], random_at_save)
        )
        return bool(now & at_save - at_start) and self.was_told_its_place

    def _by_own_state(self) -> None:
        loader, mark = self._loader, self._mark
        self._fields.rewind(self._stored, "at_iter")
        with self.draws.watching(loader, True):
            set_warm(loader, False)
            self._random.set(mark["start"]["at_iter"])
            loader.load_state_dict(copy.deepcopy(mark["own"]))
            iterator = iter(loader)
        starts_late = mark["count"] and isinstance(loader, DataLoader) and inspect.isgenerator(iterator)
        self._pass.go_on_with(self._starting_late(iterator) if starts_late else iterator, from_own_state=True)
        for _ in range(mark["own_count"], mark["count"]):
            next(self._pass.iterator, END)
            pulse.beat()

    def _starting_late(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """A generator `__iter__` draws its workers' seed at the first batch. Give it the seed of the saved pass."""
        seeds = torch.Generator()
        seeds.set_state(self._mark["start"]["at_first"]["torch"])
        with self.draws.watching(self._loader, True), with_fields(self._loader, {"generator": seeds}):
            first = next(iterator, END)
        if first is not END:
            yield first
            yield from iterator

    def _catch_up(self, is_moved: bool, on_skipped: Callable[[], object], *, replay: bool) -> None:
        cursor, loader, start, shift = self._cursor, self._loader, self._mark["start"], self._pass.shift
        by_indices = has_indices(loader) and (cursor.follows_indices or not replay or bool(shift))
        catch_up = CatchUp(
            count=0 if self._mark["stays"] else self._pass.count - (shift["count"] if shift else 0),
            fingerprints={} if shift else self._mark["trail"],
            random=self._random,
            before_last=self._pass.before_last,
            reasons=self._reasons,
            knows_its_place=is_moved or self.was_restored() or self.was_told_its_place,
            is_noisy=lambda: start["warm"] and not by_indices and self.draws.seen,
            on_skipped=on_skipped,
            reloads=self._pass.fingerprints.begin_again if by_indices and replay and not (shift or is_moved) else None,
        )
        skip = catch_up.when_read if is_moved else catch_up
        if shift and cursor.order:
            batches = cursor.order.batches_after(shift["seen"], shift["order"])
            cursor.tap.plan_skip(lambda *_: catch_up(iter(batches)))
        elif by_indices:
            cursor.tap.plan_skip(skip)
        as_found = self._fields.snapshot(), self._random.get()

        def go_back_to(moment: str) -> None:
            if not is_moved and self._fields.rewind(self._stored, moment, earlier="at_iter") and by_indices:
                catch_up.undo_with(lambda: self._undo(*as_found))
            self._random.set(start[moment], self._fields.generator_ids() if is_moved else ())

        set_warm(loader, False)
        with self.draws.watching(loader, start["warm"] or (by_indices and not catch_up.reloads)):
            self._start_workers(start["warm"])
            go_back_to("at_iter")
            with cursor.tap.in_place() if by_indices else nullcontext():
                self._pass.go_on_with(iter(loader))
        if (cursor.tap.skip or not by_indices) and (self._pass.count or shift):  # Workers have already skipped.
            go_back_to("at_first")
            if by_indices:
                cursor.tap.apply_skip()
            else:
                self._pass.go_on_with(skip(self._pass.iterator))
        if catch_up.reloads and not catch_up.positions_itself:
            for number, _ in zip(range(catch_up.count), rest_of(self._pass.iterator), strict=False):
                self._pass.fingerprints.forget_up_to(number)
                on_skipped()
                pulse.beat()
        self.positions_itself = is_moved or catch_up.positions_itself or bool(self._mark["stays"])
        cursor.set_knows_its_place(cursor.knows_its_place or (self.positions_itself and catch_up.knows_its_place))

    def _undo(self, fields: dict[str, Any], random: dict[str, Any]) -> None:
        self._fields.write(fields)
        self._random.set(random)

    def _start_workers(self, warm: bool) -> None:
        """Start persistent workers on an empty pass, so that the sampler is not iterated an extra time."""
        with self._cursor.tap.emptied(), self._cursor.tapped():
            set_warm(self._loader, warm)

    def _end_epoch_with(self, own: Any) -> None:
        if own is not None and self._cursor.is_stateful:
            self._loader.load_state_dict(copy.deepcopy(own))
            iter(self._loader)  # torchdata applies a state to the next iterator, which must be this one.
            end_restoring(self._loader)
