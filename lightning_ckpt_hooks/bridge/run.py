"""One call of `fit`, `validate` or `test`, shared by all our callbacks in that Trainer.

It turns Lightning's loops into moments that every rank reaches, and saves at two kinds of place: where a
batch is wholly over, its validation included, and where an epoch is. A save that is due on an epoch's
last batch waits for the epoch's end, so that a step is written once.
"""

import uuid
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_ckpt_hooks.bridge import resolve
from lightning_ckpt_hooks.bridge.compat import (
    builtin_callbacks,
    has_epoch_end_code,
    is_ours,
    overrides,
    require_support,
)
from lightning_ckpt_hooks.bridge.lazy_sync import reads_finished
from lightning_ckpt_hooks.bridge.loaders import Loaders
from lightning_ckpt_hooks.bridge.metrics import Evaluation, Training
from lightning_ckpt_hooks.bridge.patches import Patches, Transient
from lightning_ckpt_hooks.bridge.position import Position
from lightning_ckpt_hooks.bridge.saving import Saving
from lightning_ckpt_hooks.bridge.signals import Signals
from lightning_ckpt_hooks.bridge.spelling import Spelling
from lightning_ckpt_hooks.bridge.votes import Votes
from lightning_ckpt_hooks.bridge.weights import Fingerprint
from lightning_ckpt_hooks.bridge.wishes import Occasion
from lightning_ckpt_hooks.distributed.ranks import Ranks, initialized
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.policy.schedule import Moment
from lightning_ckpt_hooks.storage import metadata

if TYPE_CHECKING:
    from lightning_ckpt_hooks.bridge.base import Hook

_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class Run(Transient):
    def __init__(self, trainer: Any, stage: str) -> None:
        require_support(trainer)
        if trainer.world_size > 1 and not initialized():
            raise ValueError(f"{type(trainer.strategy).__name__} is not supported: it has no torch process group.")
        self.trainer, self.stage = trainer, stage
        self.hooks: list[Hook] = [each for each in trainer.callbacks if is_ours(each)]
        self.ranks = Ranks(trainer.world_size, getattr(trainer.strategy, "_timeout", None))
        # The Tuner runs the loops with other callbacks in the place of ours.
        self.patches = Patches(lambda: self.hooks[0] in trainer.callbacks)
        self.show = self.ranks.size > 1 and any(hook._shows_global_values for hook in self.hooks)

    def start(self) -> None:
        self.loaders = Loaders(self.trainer, self.patches)
        self.loading, self.damaged = resolve.agree(self.trainer, self.ranks)
        self._prepare()
        for hook in self.hooks:
            # Lightning spends some microseconds on each callback for each hook, unless the hook is None.
            for name in _STEP_HOOKS:
                if not overrides(hook, name):
                    self.patches.set(hook, name, None)
            hook._meet(self.hooks)
            hook._join(self)

    def _prepare(self) -> None:
        if self.show and self.stage in ("validate", "test"):
            Evaluation(self.trainer, getattr(self.trainer, f"{self.stage}_loop"), self.ranks, self.patches, show=True)

    def close(self) -> None:
        self.patches.undo()
        for hook in self.hooks:
            hook._run = None


class Fit(Run):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, "fit")
        hooks = self.hooks
        self.position = Position(trainer)
        self.resumed = ""
        """The file that this run goes on from."""
        self.latest: dict[str, float] = {}
        """The latest global value of each metric that a moment has had."""
        self.epoch = trainer.current_epoch
        self.writes = not trainer.fast_dev_run
        self.saving = Saving(self, [hook for hook in hooks if hook._saves and self.writes])  # type: ignore[misc]
        self.signals = Signals(trainer, (each for hook in hooks for each in hook._signals if self.writes))
        self._monitors = [hook for hook in hooks if hook._monitor]
        self._names_metrics = any(hook._names_metrics for hook in hooks)
        self.votes = Votes(self.ranks, hooks, self.saving, self.signals)
        self.partial_epoch = False
        """This epoch was resumed without the running metrics of its earlier batches."""
        self._validated: set[str] = set()
        self._reported: dict[str, float] = {}
        self._stamped = self._stepped = self._validation_forced = self._epoch_judged = False
        self.epoch_finished = False
        """In the hooks at an epoch's end: whether it ran to its last batch."""
        self._weights_before_validation: Fingerprint | None = None

    def _prepare(self) -> None:
        trainer, patches = self.trainer, self.patches
        loop = trainer.fit_loop.epoch_loop
        goes_on = trainer.global_step > 0 and not self.loading  # A second `fit` of this Trainer.
        self.id: str = (goes_on and self.hooks[0]._run_id) or self.ranks.broadcast(uuid.uuid4().hex)
        for hook in () if goes_on else self.hooks:
            hook._reset()
        self._epoch_end_code = self.ranks.any(has_epoch_end_code(trainer))
        self.training = self.validation = None
        if self.show or any(hook._needs_values for hook in self.hooks):
            self.training = Training(trainer, self.ranks, patches, show=self.show)
            self.validation = Evaluation(trainer, loop.val_loop, self.ranks, patches, show=self.show)
        elif self.signals.wanted:
            self.validation = Evaluation(trainer, loop.val_loop, self.ranks, patches, show=False)
        books = [each.book for each in (self.training, self.validation) if each]
        self.spelling = Spelling(trainer, self.ranks, books, self._epoch_end_code)
        self.loaders.before_train.append(self.signals.shield)
        self.loaders.before_validation.append(self.signals.shield)

        patches.after(trainer._signal_connector, "register_signal_handlers", self._begin)
        patches.before(trainer.fit_loop, "on_advance_start", partial(self._enter, "inside"))
        patches.before(loop, "advance", self._start_batch)
        patches.after(loop.batch_progress, "increment_processed", partial(self._enter, "batch_ending"))
        patches.around(loop, "on_advance_end", self._end_batch)
        patches.around(loop.val_loop, "run", self._validate)
        patches.before(loop.val_loop, "_on_evaluation_end", self._end_validation)
        patches.around(trainer.fit_loop, "on_advance_end", self._end_epoch)
        # Before stock monitors: they need global values, and their files need our callbacks' new state.
        for monitor in builtin_callbacks(trainer.callbacks, "EarlyStopping", "Checkpoint")[:1]:
            patches.before(monitor, "on_train_epoch_end", self._judge_epoch)
        patches.before(trainer._logger_connector, "on_epoch_end", self._after_epoch_hooks)
        patches.around(trainer.fit_loop, "on_run_end", self._end)

    def close(self) -> None:
        try:
            self.saving.close()
        finally:
            self.signals.close()
            for hook in self.hooks:
                hook._leave()
            super().close()

    # What a checkpoint holds of us.

    def stamp(self) -> dict[str, Any]:
        self._stamped = True
        with reads_finished(self.trainer, self.ranks):
            states = {key: state for key, hook in self._keyed() if (state := hook._state(self)) is not None}
        own = {"run": self.id, "order": self.saving.next_order(), "seen": sorted(self.spelling.seen)}
        return {
            "format": metadata.FORMAT,
            **own,
            "validated": sorted(self._validated),
            "latest": dict(self.latest),
            "callbacks": states,
        }

    def load(self, checkpoint: dict[str, Any], source: str) -> None:
        if self._stamped:  # The Tuner goes back to a checkpoint that it has just made.
            return
        stamp = checkpoint.get(metadata.KEY, {})
        metadata.require_known_format(stamp, source)
        self.resumed = source
        self.id = stamp.get("run", self.id)
        self.spelling.seen.update(stamp.get("seen", ()))
        self._validated.update(stamp.get("validated", ()))
        self.latest.update(stamp.get("latest", {}))
        for key, hook in self._keyed():
            hook._restore(self, stamp.get("callbacks", {}).get(key), checkpoint)

    def _keyed(self) -> list[tuple[str, "Hook"]]:
        seen: Counter[str] = Counter()
        keyed = []
        for hook in self.hooks:
            seen[hook._kind] += 1
            keyed.append((f"{hook._kind} #{seen[hook._kind]}", hook))
        return keyed

    # The loops.

    def _enter(self, phase: Any) -> None:
        self.position.phase = phase

    def _begin(self) -> None:
        self.position.previous_step = self.trainer.global_step
        progress = self.trainer.fit_loop.epoch_progress.current
        self.partial_epoch = bool(self.resumed) and progress.started > progress.processed
        self.signals.install(self.patches)
        for hook in self.hooks:
            hook._begin(self)
        self.saving.open(read_only=self.position.finished)
        for hook in self.hooks if self.writes else ():
            hook._run_id = self.id

    def _start_batch(self) -> None:
        self.position.phase = "inside"
        self.votes.before_batch()

    def _end_batch(self, original: Any, *args: Any) -> None:
        position = self.position
        self._stepped = self.trainer.global_step != position.previous_step or position.phase == "validation_due"
        self.votes.after_batch()
        self._emit("batch")
        position.previous_step = self.trainer.global_step
        original(*args)
        position.phase = "between_batches"
        if position.last_batch or position.stopping:
            if not position.last_batch:  # A longer run would go on with this epoch, so a resume must.
                position.hold()
            if self._monitors and self._epoch_end_code:
                self.saving.keep_earned_weights(self._occasion(final=False))
        else:
            position.held = None
            self._boundary()

    def _validate(self, original: Any) -> Any:
        if self.trainer.sanity_checking:
            return original()
        position = self.position
        if self.training and self.show:
            self.training.settle_steps()
        forced = position.validation_is_forced()
        position.phase = "validation_due"
        position.hold()
        if self._stepped and not position.stopping:
            if self.votes.signal or not (position.last_batch or self._monitors or self._names_metrics):
                self._boundary()  # Nothing of ours waits for this validation.
            if self.validation and self.signals.wanted and not self.saving.delegated:
                self._weights_before_validation = Fingerprint(self.trainer.lightning_module.parameters())
                self.validation.watch = self._watch_validation
        self._validation_forced = forced
        result = original()
        self.votes.now()
        return result

    def _watch_validation(self) -> None:
        self.votes.now()
        before = self._weights_before_validation
        if self.votes.signal and before:
            # A hook that has swapped averaged weights in must get to swap them out again.
            self._weights_before_validation = None
            if not self.ranks.any(not before.matches(Fingerprint(self.trainer.lightning_module.parameters()))):
                self._boundary()

    def _end_validation(self) -> None:
        self._validated.update(self.validation.values if self.validation else ())
        if self.trainer.sanity_checking:
            return
        self.position.phase = "validation_ending"
        if not self._validation_forced:
            self.position.held = None
        if self.validation:
            self.validation.watch = None
        self._emit("validation", self.validation.values if self.validation else {})

    def _end_epoch(self, original: Any) -> None:
        position = self.position
        self.epoch_finished = position.last_batch or not position.stopping
        self._epoch_judged, position.phase = False, "epoch_ending"
        if self.epoch_finished:
            position.held = None
        original()
        position.phase, self._stepped, self.partial_epoch = "between_epochs", True, False
        self.votes.now()
        final = position.finished
        with position.in_finished_epoch():
            self._boundary(final=final)

    def _judge_epoch(self) -> None:
        if not self._epoch_judged:
            self._epoch_judged = True
            values = self.training.epoch_values(complete=True) if self.training else {}
            reported, self._reported = self._reported, {}
            self.latest.update(self._step_values(False))
            self._emit("epoch", {**values, **reported})

    def _after_epoch_hooks(self) -> None:
        if self.trainer.training:
            if self._epoch_judged and self.training and self.show:
                self.training.epoch_values(complete=True)  # A monitor may have logged, too.
            self._judge_epoch()

    def _end(self, original: Any) -> None:
        self._boundary(final=True)
        self.saving.finish()
        exporters = [hook for hook in self.hooks if hook._exports]
        before = Fingerprint(self.trainer.lightning_module.parameters() if exporters else ())
        original()
        after = Fingerprint(self.trainer.lightning_module.parameters() if exporters else ())
        if exporters and self.ranks.any(not before.matches(after)):  # Weight averaging swaps its result in.
            self._boundary(final=True, weights_changed=True)
            self.saving.finish()
        for hook in self._monitors:
            assert hook._monitor is not None
            problem = self.spelling.problem(type(hook).__name__, hook._monitor.name)
            if problem and self.ranks.is_global_zero and self.writes:
                warn(problem)
        for hook in self.hooks:
            hook._end(self)
        self.hooks[0]._farewell = self.trainer.global_step, self.stamp()
        self.votes.now()
        self.votes.obey_signals(self.trainer.global_step)

    # Moments and saves.

    def report(self, name: str, values: dict[str, float]) -> None:
        """Log the global results of an evaluation that a callback has just made."""
        assert self.training is not None
        self.spelling.promised.discard(name)
        at_epoch_end = self.position.phase == "epoch_ending"
        self.training.publish(values, self.trainer.fit_loop.epoch_loop._batches_that_stepped - at_epoch_end)
        if at_epoch_end:
            self._reported.update(values)
        else:
            self._emit("evaluation", values)

    def _emit(self, kind: Any, values: dict[str, float] | None = None) -> None:
        self.epoch = self.trainer.current_epoch
        moment = Moment(
            kind,
            self.epoch,
            self.trainer.global_step,
            self.position.previous_step,
            kind == "epoch" and self.epoch_finished,
            values or {},
            partial(self._step_values, kind == "batch"),
            self._unjudged(kind),
        )
        self.latest.update(moment.values)
        self.spelling.seen.update(moment.values)
        if kind != "batch" or self.position.phase == "batch_ending":  # A resume ends the old batch again.
            self.spelling.passed(kind)
        for hook in self.hooks:
            if hook._monitor and hook._monitor.looks_at(moment) and self.writes:
                self.spelling.check(type(hook).__name__, hook._monitor.name)
            hook._on(self, moment)

    def _unjudged(self, kind: str) -> set[str]:
        """A name that validation logs means that value. And a part of an epoch has no mean to compare."""
        if kind not in ("batch", "epoch"):
            return set()
        if kind == "epoch" and self.partial_epoch and self.training:
            return self._validated | self.training.book.names_over_batches()
        return self._validated

    def latest_values(self) -> dict[str, float]:
        """In mid-epoch, with the values of the latest steps. This may cost a collective."""
        return {**self.latest, **self._step_values(False)}

    def _step_values(self, this_batch: bool) -> dict[str, float]:
        values = self.training.step_values(this_batch=this_batch) if self.training else {}
        self.spelling.seen.update(values)
        return values

    def _occasion(self, *, final: bool, weights_changed: bool = False) -> Occasion:
        signal_number = self.votes.signal if self._stepped else 0
        return Occasion(
            self.epoch, self.trainer.global_step, final, signal_number, self._stepped, weights_changed, self.latest
        )

    def _boundary(self, *, final: bool = False, weights_changed: bool = False) -> None:
        at = self._occasion(final=final, weights_changed=weights_changed)
        if self.saving.is_due(at):
            if self.training and self._names_metrics:
                latest = self.latest if self.position.phase == "between_epochs" else self.latest_values()
                at = replace(at, values={**self.training.own_values(), **latest})
            self.saving.save(at)
        if self._stepped and not final:
            self.votes.obey_signals(self.trainer.global_step)
