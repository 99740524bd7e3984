"""Whether the user's code gathers the ranks' results of an evaluation. It then counts on their padding.

Reading the hooks finds most gathers, and watching a padded pass finds the rest. Where the reading leaves a doubt, the
padding stays until a whole pass has shown none.
"""

import sys
from functools import cached_property
from types import FrameType
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of
from lightning_ckpt_hooks.distributed import ranks
from lightning_ckpt_hooks.exact_validation import batch_reliance
from lightning_ckpt_hooks.exact_validation.gather_search import (
    gathering_function,
    gathers,
    may_know_of_ranks,
    unreadable_function,
)
from lightning_ckpt_hooks.exact_validation.padding import Padding
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part
from lightning_ckpt_hooks.torch_state.attributes import LIBRARIES, is_installed, is_users
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch
from lightning_ckpt_hooks.torch_state.metric_objects import syncs_item_by_item

_STEP_HOOKS = "{0}_step", "on_{0}_batch_start", "on_{0}_batch_end"
_END_HOOKS = "on_{0}_epoch_end", "on_{0}_end"
_LAST_HOOKS = "on_train_end", "on_fit_end"
_BETWEEN = LIBRARIES | {"lightning_utilities", "lightning_ckpt_hooks", "contextlib"}
"""The packages whose frames lie between a collective and the user's code."""
_PASS, _EPOCH_END = "pass", "epoch end"
_GATHERS = "`{}` gathers the ranks' results, and may count on their sizes"
_MAY_GATHER = "`{}` may gather the ranks' results, and no whole pass has yet shown that it does not"
_UNEVEN_UPDATES = "{} needs equally many updates on all ranks"


class Gathers:
    """The findings are the same on all ranks. They are checkpointed, so that a resume gives the same scores."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._stage = "test" if run.stage == "test" else "validation"
        self.seen: str | None = None
        """Why the padding stays from now on."""
        self._shown: set[str] = set()
        self.steps: dict[int, int] = {}
        """By loader, once a step has run: the size of the largest collective in its steps, or -1 for none."""
        if run.is_fit:
            run.keep("exact validation", Part(self._capture, self._restore))

    def _capture(self) -> dict[str, Any] | None:
        state = {"seen": self.seen, "shown": sorted(self._shown), "steps": dict(self.steps)}
        return state if self.steps else None

    def _restore(self, state: dict[str, Any] | None) -> None:
        if state:
            self.seen, self._shown, self.steps = state["seen"], set(state["shown"]), dict(state["steps"])

    def see_collective(self, name: str) -> bool:
        """Call from inside a collective. Returns whether it is ours or torchmetrics', which accept uneven data."""
        frame: FrameType | None = sys._getframe(1)
        while frame and (package := _package_of(frame)) in _BETWEEN:
            if package == "torchmetrics" and frame.f_code.co_name == "_sync_dist":
                if syncs_item_by_item(metric := frame.f_locals.get("self")):
                    self.seen = self.seen or _UNEVEN_UPDATES.format(type(metric).__name__)
                return True
            if frame.f_globals["__name__"] == ranks.__name__:
                return True
            frame = frame.f_back
        if "gather" in name and frame:
            self.seen = self.seen or _GATHERS.format(getattr(frame.f_code, "co_qualname", frame.f_code.co_name))
        return False

    def see_step(self, loader: int, collective_size: int) -> None:
        self.steps[loader] = max(self.steps.get(loader, -1), collective_size)

    def end_pass(self) -> None:
        self._shown.add(_PASS)

    def end_epoch(self) -> None:
        if _PASS in self._shown:
            self._shown.add(_EPOCH_END)

    def obstacle(self, *, steps_are_unseen: bool) -> str | None:
        found = self._found
        doubts = (found[each] for each in (_PASS, _EPOCH_END) if each not in self._shown)
        return (
            found["sure"]
            or found["ranks"]
            or self.seen
            or next(filter(None, doubts), None)
            or (found["forward"] if steps_are_unseen else None)
        )

    @cached_property
    def _found(self) -> dict[str, str | None]:
        """A collective, since some callbacks may be on one rank."""
        everyones = self._run.ranks.gather(self._read())
        return {kind: next(filter(None, (each[kind] for each in everyones)), None) for kind in everyones[0]}

    def _read(self) -> dict[str, str | None]:
        later = ("on_train_epoch_end",) if self._run.is_fit else ()
        at_end = self._search(*_END_HOOKS, *later, *_LAST_HOOKS if self._run.is_fit else ())
        steps = (getattr(each, "__func__", each) for each in self._hooks(_STEP_HOOKS))
        in_step = next(
            (each.__qualname__ for each in steps if hasattr(each, "__code__") and is_users(each) and gathers(each)),
            None,
        )
        sure = gathering_function(at_end) or in_step
        metric = next(filter(syncs_item_by_item, at_end.things), None)
        in_helpers = gathering_function(self._search(*_STEP_HOOKS))
        names = {
            _PASS: in_helpers or self._guess(_END_HOOKS),
            _EPOCH_END: self._guess(later),
            "forward": gathering_function(self._search(*_STEP_HOOKS, "forward", forwards=True)),
        }
        return {
            **self._read_reliance(),
            "sure": (sure and _GATHERS.format(sure))
            or (metric is not None and _UNEVEN_UPDATES.format(type(metric).__name__))
            or None,
            **{kind: name and _MAY_GATHER.format(name) for kind, name in names.items()},
        }

    def _read_reliance(self) -> dict[str, str | None]:
        given = self._trainer, self._trainer.lightning_module
        steps, end = (
            CodeSearch(self._hooks(hooks), given, forwards=False, reads=lambda e: is_users(e) and not is_installed(e))
            for hooks in ((*_STEP_HOOKS, "forward"), _END_HOOKS)
        )
        found = {
            "ranks": (batch_reliance.counts_ranks(end), "computes with the number of ranks"),
            "outputs": (batch_reliance.keeps_outputs(steps, end), "keeps results that your script may gather"),
            "squeeze": (batch_reliance.squeezes(steps), "squeezes, and would get a batch of one sample"),
            "stack": (batch_reliance.stacks_outputs(steps, end), "may need batches of one size"),
            "batches": (batch_reliance.counts_batches(steps, end), "goes by the number of batches"),
        }
        return {kind: name and f"`{name}` {does}" for kind, (name, does) in found.items()}

    def reliance_on(self, padding: Padding, *, is_asked_for: bool) -> str | None:
        """Why the user's code needs this loader's padded last batch, if it does.

        Kept outputs count only in `validate` and `test`, after which the script may gather them unseen.
        """
        size, is_full = padding.last_batch_size, padding.last_batch_size == padding.batch_size
        applies = {
            "outputs": not (self._run.is_fit or is_asked_for),
            "squeeze": size == 2,
            "stack": size > 1 and is_full and padding.samples > size * self._run.ranks.size,
            "batches": size == 1 and padding.samples >= self._run.ranks.size,
        }
        return next(filter(None, (self._found[kind] for kind, does in applies.items() if does)), None)

    def _guess(self, hooks: tuple[str, ...]) -> str | None:
        search = self._search(*hooks, forwards=True, guesses=True)
        return gathering_function(search) or unreadable_function(search)

    def _hooks(self, names: tuple[str, ...]) -> list[Any]:
        owners = self._trainer.lightning_module, *callbacks_of(self._trainer)
        return list(filter(None, (getattr(each, name.format(self._stage), None) for each in owners for name in names)))

    def _search(self, *hooks: str, forwards: bool = False, guesses: bool = False) -> CodeSearch:
        given = self._trainer, self._trainer.lightning_module
        return CodeSearch(self._hooks(hooks), given, forwards=forwards, guesses=guesses, reads=may_know_of_ranks)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
