"""Whether a hook has swapped other weights in for a validation.

There is one way to tell: compare the weights with a fingerprint that was taken as the validation began.
"""

from functools import cached_property

from lightning_ckpt_hooks.bridge.callbacks import has_code_for
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import is_sharded, shards_with_torch, stable_parameters
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.validated.exchange import exchanged_keys, trained_names
from lightning_ckpt_hooks.torch_state.attribute_use import AttributeUse
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch
from lightning_ckpt_hooks.torch_state.fingerprint import Fingerprint

_BEFORE_STEP = "on_validation_model_eval on_validation_start on_validation_epoch_start on_validation_batch_start train"
_AFTER_STEP = "on_validation_batch_end on_validation_epoch_end on_validation_end on_validation_model_train"
_IN_STEP = "validation_step forward on_before_batch_transfer on_after_batch_transfer"
_REACHES_WEIGHTS = {
    *("parameters", "named_parameters", "state_dict", "load_state_dict", "optimizers", "param_groups"),
    *("data", "weight", "bias", "setattr", "getattr", "swap_tensors", "apply"),
}


class Swaps:
    """Rank 0, whose weights are saved, looks at each validation's first step. Any rank may `watch` and ask."""

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._is_sharded = run, run.trainer, is_sharded(run.trainer)
        self.seen = False
        """From the first step of a validation on: whether it runs on other weights than training has left."""
        self.exchanged: dict[str, str] = {}
        """Where the module has traded weights with its own copy: for each key of the copy, the key in use."""
        self._parameters: Fingerprint | None = None
        self._before_step: tuple[Fingerprint, set[str]] | None = None
        """The buffers, and the names of the trained parameters."""
        self._swapped_in: tuple[int, Fingerprint] | None = None
        for event in Event.BEFORE_VALIDATION, Event.VALIDATION_DONE:  # A StopIteration skips the second.
            run.on(event, self._stop_watching, Order.TRACK)
        if run.is_global_zero and (shards_with_torch(run.trainer) or not self._is_sharded):
            run.on(Event.RESTORED, self._look_for_hooks)

    def watch(self) -> None:
        """Call this at `BEFORE_VALIDATION`, to ask `have_changed` during it. It costs one pass over the weights."""
        self._parameters = self._parameters or self._parameters_now()

    @cached_property
    def are_possible(self) -> bool:
        """Whether a validation has code that could leave other weights in place between its batches."""
        if has_code_for(self._trainer, f"{_BEFORE_STEP} {_AFTER_STEP}"):
            return True
        module = self._trainer.lightning_module
        code = CodeSearch([getattr(module, name) for name in _IN_STEP.split()], (), forwards=True)
        writes = (name for name in code.names if name in _REACHES_WEIGHTS or name.endswith("_"))
        return any(writes) or bool(AttributeUse(code.functions).assigned)

    def have_changed(self) -> bool:
        """Whether the parameters are others than this validation began with. False outside one that is watched."""
        return self._parameters is not None and not self._parameters.matches(self._parameters_now())

    def are_still_in_place(self) -> bool:
        """Whether those that were swapped in at this step have not been swapped out."""
        step, swapped = self._swapped_in or (-1, None)
        return bool(swapped and step == self._trainer.global_step and swapped.matches(self._parameters_now()))

    def _parameters_now(self) -> Fingerprint:
        return Fingerprint(stable_parameters(self._trainer))

    def _buffers_now(self) -> Fingerprint:
        return Fingerprint(() if self._is_sharded else self._trainer.lightning_module.buffers())

    def _stop_watching(self) -> None:
        self._parameters = None

    def _look_for_hooks(self) -> None:
        # The average of `WeightAveraging` is at hand in any case, unless it is sharded.
        if has_code_for(self._trainer, _BEFORE_STEP, but="" if self._is_sharded else "WeightAveraging"):
            self._run.on(Event.BEFORE_VALIDATION, self._start_validation, Order.EXIT)
            self._run.on(Event.EVAL_STEP, self._look, Order.TRACK)

    def _start_validation(self) -> None:
        self.watch()
        self._before_step = self._buffers_now(), set() if self._is_sharded else trained_names(self._trainer)

    def _look(self) -> None:
        if self._before_step is None or self._parameters is None:
            return
        (buffers, trained), self._before_step = self._before_step, None
        before, now = (self._parameters, buffers), (self._parameters_now(), self._buffers_now())
        has_other_parameters = not before[0].matches(now[0])
        self.seen = has_other_parameters or not before[1].matches(now[1])
        if not self._is_sharded:
            self._swapped_in = (self._trainer.global_step, now[0]) if has_other_parameters else None
            self.exchanged = exchanged_keys(self._trainer.lightning_module, before, now, trained) if self.seen else {}
