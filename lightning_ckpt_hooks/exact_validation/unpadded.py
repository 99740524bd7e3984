"""Evaluate without a sampler's padding, where nobody counts on it and ranks with uneven data cannot hang.

The choice is made just before a loader's last batch. If the ranks then disagree on a collective, that is an error.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.bridge.strategies import collective_timeout, is_sharded
from lightning_ckpt_hooks.exact_validation.collective_watch import CollectiveWatch, RanksDisagree
from lightning_ckpt_hooks.exact_validation.gathers import Gathers
from lightning_ckpt_hooks.exact_validation.padding import Padding
from lightning_ckpt_hooks.exact_validation.repeated_step import RepeatedStep
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.metrics.evaluation import EvaluationValues
from lightning_ckpt_hooks.metrics.recorder import LogEntry, LogRecorder
from lightning_ckpt_hooks.metrics.reducer import EvaluationReducer
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.metric_objects import metric_objects, syncs_item_by_item

_OFF = "`ExactValidation(enabled=False)` keeps the padding"
_NOTICEABLE = 1 / 1000


class _StandIn(Transient):
    """What Lightning iterates in the place of a padded loader."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches
        self.sampler, self.batch_sampler = loader.sampler, loader.batch_sampler  # Lightning sets their epoch.

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class UnpaddedEvaluation:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._ranks = run, run.trainer, run.ranks
        self._stage = "test" if run.stage == "test" else "validation"
        self._watch, self._gathers = CollectiveWatch(collective_timeout(run.trainer), self._see), Gathers(run)
        self._is_asked_for = False
        self._step: int | None = None
        """The loader whose step is running."""
        self._has_padding = False
        self._whole_batch: Callable[[], Any] | None = None
        """While this rank's batch lacks its last sample: gives the batch that has it."""
        self._own_samples: list[int] = []
        """For each loader of this round whose padding is left out."""
        self._unweighted: dict[str, str] = {}
        self._warned: set[str] = set()
        run.use(EvaluationReducer)
        recorder = run.use(EvaluationValues).recorder
        recorder.on_logged.subscribe(self._count_in_floats)
        self._repeated = RepeatedStep(run, recorder)
        recorder.on_logged.subscribe(partial(self._weigh_mean_of_rank, recorder))
        run.on(Event.EVALUATE, self._evaluate)
        if run.is_fit:
            run.on(Event.END_EPOCH, self._end_epoch)
        run.on(Event.RUN_EVAL_STEP, self._run_step)
        run.on(Event.EVAL_HOOKS_DONE, self._name_unweighted_means)
        run.on(Event.RESET_EVAL_LOOP, self._reset)
        run.on(Event.EVAL_BATCH_START, self._start_step, Order.EXIT)
        run.on(Event.EVAL_BATCH_END, self._end_step, Order.TRACK)

    def note_asked_for(self) -> None:
        """The user has added `ExactValidation`. If only a monitor enabled it, negligible padding gets no warning."""
        self._is_asked_for = True

    def _count_in_floats(self, entry: LogEntry) -> None:
        """`sync_dist` divides by the ranks' mean count of samples, and Lightning would round that down."""
        if entry.samples is not None:
            entry.logged.count_in_floats()

    def _weigh_mean_of_rank(self, recorder: LogRecorder, entry: LogEntry) -> None:
        """Weight a value that an epoch-end hook logs by this rank's number of samples."""
        logged = entry.logged
        if self._own_samples == [0] and not logged.per_batch and len(self._run.loaders.evaluation) == 1:
            return entry.take_back()
        if logged.per_batch or entry.epoch_key.op != "ratio" or not self._own_samples or recorder.size_was_given:
            return None
        if len(self._run.loaders.evaluation) > 1:
            self._unweighted[logged.name] = repr(float(entry.value))
        else:
            entry.add_weight(self._own_samples[0] - 1)
        return None

    def _name_unweighted_means(self) -> None:
        own, self._unweighted = self._unweighted, {}
        if self._own_samples and len(self._run.loaders.evaluation) > 1:
            everyones = self._ranks.gather(own)
            if names := [name for name in own if any(each.get(name) != own[name] for each in everyones)]:
                self._warn(
                    f"ExactValidation cannot tell which loader's samples {listed(names)} stands for, so all ranks "
                    "count alike. Log a mean over a rank's own samples with their number as `batch_size`."
                )

    def _evaluate(self, evaluate: Callable[[], Any]) -> Any:
        self._watch.compare(False)
        result = self._watched(evaluate)
        if self._has_padding and not self._trainer.sanity_checking:
            self._gathers.end_pass()
        return result

    def _end_epoch(self, end: Callable[[], None]) -> None:
        if not self._has_padding:
            return end()
        self._watched(end)
        return self._gathers.end_epoch()

    def _watched(self, call: Callable[[], Any]) -> Any:
        seen = self._gathers.seen
        try:
            with self._watch.watching():
                result = call()
        except RanksDisagree as error:
            raise RuntimeError(
                f"The ranks disagree on a collective, where ExactValidation has given them uneven data: {error}. "
                f"{_OFF}."
            ) from None
        except Exception:
            if self._own_samples and self._watch.compares:
                warn(f"This error follows a {self._stage} in which some ranks had one sample less. {_OFF}.")
            raise
        if self._own_samples and self._gathers.seen != seen:
            self._warn(f"The padding was left out of this {self._stage}, and stays from now on: {self._gathers.seen}.")
        return result

    def _see(self, name: str, size: int) -> None:
        if self._has_padding:
            takes_uneven_data = self._gathers.see_collective(name)
            if self._step is not None:
                self._gathers.see_step(self._step, 0 if takes_uneven_data else size)

    def _reset(self, reset: Callable[[], None]) -> None:
        loaders, self._own_samples = self._run.loaders, []
        paddings = [Padding.of(each) for each in loaders.evaluation]
        self._has_padding = any(each and each.repeats for each in paddings)
        if self._trainer.sanity_checking:  # Keep the padding: this pass only shows which collectives run.
            return reset()
        stand_ins = [self._stand_in(*each) for each in enumerate(paddings)]
        with loaders.evaluating_with(
            [each if own is None else own for own, each in zip(stand_ins, loaders.evaluation, strict=True)]
        ):
            return reset()

    def _stand_in(self, index: int, padding: Padding | None) -> _StandIn | None:
        if padding is None or not self._run.loaders.evaluates_all_of(index):
            return None
        if padding.drops_samples and self._is_asked_for:
            self._warn("ExactValidation cannot match one process: `drop_last` leaves out other samples here.")
        if padding.drops_samples or not padding.repeats:
            return None
        if reason := padding.why_it_stays() or self._obstacle or self._obstacle_in_code(index, padding, final=False):
            self._keep(padding, reason)
            return None
        self._watch.compare(True)
        may_drop = partial(self._may_drop, index, padding)
        return _StandIn(padding.loader, partial(padding.batches, may_drop, self._note_whole_batch))

    def _may_drop(self, index: int, padding: Padding) -> bool:
        if reason := self._obstacle_in_code(index, padding, final=True):
            self._keep(padding, reason)
            return False
        self._own_samples.append(padding.own_samples)
        if not padding.own_samples:
            self._repeated.comes_next()
        return True

    def _note_whole_batch(self, load: Callable[[], Any]) -> None:
        self._whole_batch = load

    def _run_step(self, step: Callable[..., None]) -> None:
        """Code that has only had the padded batches may fail on a shorter one, as `squeeze` does on one sample."""
        whole_batch, self._whole_batch = self._whole_batch, None
        if whole_batch is None or self._gathers.steps.get(self._step or 0, -1) >= 0:
            return step()
        try:
            with self._repeated.undone_on_error():
                return step()
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
            if isinstance(error, RanksDisagree):
                raise
            batch, cause = whole_batch(), error
        step(batch)
        if "short" not in self._warned:
            self._warned.add("short")
            warn(f"The {self._stage} step fails on a batch without its padding, so it gets the whole one: {cause!r}.")
        return None

    @cached_property
    def _obstacle(self) -> str | None:
        """A reason to keep every loader's padding. A collective, since some callbacks may be on one rank."""
        return next(filter(None, self._ranks.gather(self._own_obstacle())), None)

    def _own_obstacle(self) -> str | None:
        if is_sharded(self._trainer):
            return f"{type(self._trainer.strategy).__name__} makes a collective in each step"
        if self._run.loaders.evaluation_passes < len(self._run.loaders.evaluation):
            return "the CombinedLoader is not sequential"
        held = [each for callback in callbacks_of(self._trainer) for each in vars(callback).values()]
        for metric in *metric_objects(self._trainer.lightning_module).values(), *held:
            if syncs_item_by_item(metric):
                return f"{type(metric).__name__} needs equally many updates on all ranks"
        return None

    def _obstacle_in_code(self, index: int, padding: Padding, *, final: bool) -> str | None:
        steps, loaders = self._gathers.steps, range(index, len(self._run.loaders.evaluation))
        if reason := self._gathers.obstacle(steps_are_unseen=final and not steps.keys() >= set(loaders)):
            return reason
        if reason := self._gathers.reliance_on(padding, is_asked_for=self._is_asked_for):
            return reason
        loses_a_batch = padding.last_batch_size == 1 and padding.samples >= self._ranks.size
        if steps.get(index, -1) > (-1 if loses_a_batch else 1):  # One number is the same size for any batch.
            return f"there is a collective in each {self._stage} step"
        if final and loses_a_batch and index not in steps:
            return "a rank would have fewer batches, and no step has shown whether it may"
        return None

    def _start_step(self, loader: int) -> None:
        self._step = loader
        self._gathers.see_step(loader, -1)

    def _end_step(self) -> None:
        model, step, self._step = self._trainer.model, self._step, None
        # After a step with gradients, DDP broadcasts its buffers again, from C++.
        if step is not None and isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
            self._gathers.see_step(step, 0)

    def _keep(self, padding: Padding, reason: str) -> None:
        if "keeps" not in self._warned and (self._is_asked_for or padding.repeats > _NOTICEABLE * padding.samples):
            self._warned.add("keeps")
            adds = f"adds {padding.repeats} to {padding.samples} samples"
            self._warn(
                f"Scores count some samples twice. ExactValidation keeps the sampler's padding, which {adds}: {reason}."
            )

    def _warn(self, message: str) -> None:
        if self._run.is_global_zero and message not in self._warned:
            self._warned.add(message)
            warn(message)
