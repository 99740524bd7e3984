"""Evaluate without a sampler's padding, where ranks with uneven data cannot hang.

Steps are watched for collectives, and the choice is made just before a loader's last batch. Code that has not run
by then is searched for gathers. If the ranks disagree on a collective all the same, that is an error.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.patches import Transient
from lightning_ckpt_hooks.bridge.strategies import collective_timeout, is_sharded
from lightning_ckpt_hooks.distributed.watch import CollectiveWatch, RanksDisagree
from lightning_ckpt_hooks.messages import listed, warn
from lightning_ckpt_hooks.metrics.evaluation import EvaluationValues
from lightning_ckpt_hooks.metrics.recorder import Line, LogRecorder
from lightning_ckpt_hooks.metrics.reducer import EvaluationReducer
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.gather_search import gathering_function
from lightning_ckpt_hooks.torch_state.metric_objects import metric_objects, syncs_item_by_item
from lightning_ckpt_hooks.torch_state.padding import Padding

_STEP_HOOKS = "{0}_step", "on_{0}_batch_start", "on_{0}_batch_end", "forward"
_END_HOOKS = "on_{0}_epoch_end", "on_{0}_end"
_GATHERS = "{} gathers tensors, which need one size on all ranks (`all_gather_object` and torchmetrics do not)"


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
        self._watch = CollectiveWatch(collective_timeout(run.trainer))
        self._steps_communicate: dict[int, bool] = {}
        """By loader, once one of its steps has run."""
        self._loader = self._count_at_step = 0
        self._own_samples: list[int] = []
        """For each loader of this round whose padding is left out."""
        self._unweighted: dict[str, str] = {}
        self._warned: set[str] = set()
        run.use(EvaluationReducer)
        recorder = run.use(EvaluationValues).recorder
        recorder.on_logged.append(self._count_in_floats)
        recorder.on_logged.append(partial(self._weigh_mean_of_rank, recorder))
        run.on(Event.EVALUATE, self._watched)
        run.on(Event.END_EPOCH, lambda end: self._watched(end) if self._watch.compares else end())
        run.on(Event.EVAL_HOOKS_DONE, self._name_unweighted_means)
        run.on(Event.RESET_EVAL_LOOP, self._reset)
        run.on(Event.EVAL_BATCH_START, self._start_step, Order.EXIT)
        run.on(Event.EVAL_BATCH_END, self._end_step, Order.TRACK)

    def _count_in_floats(self, line: Line) -> None:
        """`sync_dist` divides by the ranks' mean count of samples, and Lightning would round that down."""
        if line.samples is not None:
            line.logged.samples = line.logged.samples.to(line.logged.epoch_value.dtype)

    def _weigh_mean_of_rank(self, recorder: LogRecorder, line: Line) -> None:
        """A value from the hooks at the end stands for all of this rank's samples."""
        logged = line.logged
        if logged.per_batch or line.epoch_key.op != "ratio" or not self._own_samples or recorder.size_was_given:
            return
        if len(self._run.loaders.evaluation) > 1:
            self._unweighted[logged.name] = repr(float(line.value))
        else:
            logged.add_weight(line.value, self._own_samples[0] - 1)
            line.samples = None if line.samples is None else logged.samples.clone()

    def _name_unweighted_means(self) -> None:
        own, self._unweighted = self._unweighted, {}
        if self._own_samples and len(self._run.loaders.evaluation) > 1:
            everyones = self._ranks.gather(own)
            if names := [name for name in own if any(each.get(name) != own[name] for each in everyones)]:
                self._warn(
                    f"ExactValidation cannot tell which loader's samples {listed(names)} stands for, so all ranks "
                    "count alike. Log a mean over a rank's own samples with their number as `batch_size`."
                )

    def _watched(self, call: Callable[[], Any]) -> Any:
        try:
            with self._watch.watching():
                return call()
        except RanksDisagree as error:
            raise RuntimeError(
                f"The ranks disagree on a collective, where ExactValidation has given them uneven data: {error}. "
                "Gather once, with `all_gather_object` or a torchmetrics object, or remove ExactValidation."
            ) from None

    def _reset(self, reset: Callable[[], None]) -> None:
        loaders, self._own_samples = self._run.loaders, []
        if self._trainer.sanity_checking:  # Its values do not count, and its steps show what the others will do.
            return reset()
        with loaders.evaluating_with([self._stand_in(*each) for each in enumerate(loaders.evaluation)]):
            return reset()

    def _stand_in(self, index: int, loader: Any) -> Any:
        padding = Padding.of(loader)
        if padding is None or not self._run.loaders.evaluates_all_of(index):
            return loader
        if padding.drops_samples:
            self._warn("ExactValidation cannot match one process: `drop_last` leaves out other samples here.")
        if padding.drops_samples or not padding.repeats:
            return loader
        if reason := padding.why_it_stays() or self._obstacle or self._obstacle_in_steps(index, padding, final=False):
            self._keep(padding, reason)
            return loader
        self._watch.compares = True
        return _StandIn(loader, partial(padding.batches, partial(self._may_drop, index, padding)))

    def _may_drop(self, index: int, padding: Padding) -> bool:
        if reason := self._obstacle_in_steps(index, padding, final=True):
            self._keep(padding, reason)
        else:
            self._own_samples.append(padding.own_samples)
        return not reason

    @cached_property
    def _obstacle(self) -> str | None:
        """What holds for all loaders. A collective, since some callbacks may be on one rank."""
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
        later = (*_END_HOOKS, "on_train_epoch_end") if self._run.is_fit else _END_HOOKS
        return self._gather_in(later) or self._gather_in(_STEP_HOOKS[:3], depth=1)  # It may wait for the last batch.

    def _obstacle_in_steps(self, index: int, padding: Padding, *, final: bool) -> str | None:
        if self._steps_communicate.get(index):
            return f"there is a collective in each {self._stage} step"
        if index in self._steps_communicate or not final:
            return None
        if padding.last_batch_size == 1:
            return "a rank would have fewer batches, and no step has shown whether it may"
        return self._gather_in(_STEP_HOOKS)

    def _gather_in(self, hooks: tuple[str, ...], depth: int = 5) -> str | None:
        module = self._trainer.lightning_module
        owners = module, *callbacks_of(self._trainer)
        roots = (getattr(owner, hook.format(self._stage), None) for owner in owners for hook in hooks)
        name = gathering_function(filter(None, roots), module, depth)
        return name and _GATHERS.format(f"`{name}`")

    def _start_step(self, loader: int) -> None:
        self._loader, self._count_at_step = loader, self._watch.count

    def _end_step(self) -> None:
        model = self._trainer.model
        # After a step with gradients, DDP broadcasts its buffers again, from C++.
        syncs_buffers = isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers()
        communicates = syncs_buffers or self._watch.count > self._count_at_step
        self._steps_communicate[self._loader] = communicates or self._steps_communicate.get(self._loader, False)

    def _keep(self, padding: Padding, reason: str) -> None:
        self._warn(
            f"ExactValidation keeps the sampler's padding, which adds {padding.repeats} to {padding.samples} "
            f"samples: {reason}."
        )

    def _warn(self, message: str) -> None:
        if self._run.is_global_zero and message not in self._warned:
            self._warned.add(message)
            warn(message)
