"""Whether a hook has swapped other weights in for a validation. Only rank 0, whose weights are saved, looks."""

from torch import nn

from lightning_ckpt_hooks.bridge.callbacks import has_code_for
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.strategies import is_sharded
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.saving.validated.fingerprint import Fingerprint, ParametersBeforeValidation

_BEFORE_STEP = "on_validation_model_eval on_validation_start on_validation_epoch_start on_validation_batch_start train"


class Swaps:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._parameters = run.use(ParametersBeforeValidation)
        self.seen = False
        """From the first step of a validation on: whether it runs on other weights than training has left."""
        self.exchanged: dict[str, str] = {}
        """Where the module has traded weights with its own copy: for each key of the copy, the key in use."""
        self._before: tuple[Fingerprint, Fingerprint] | None = None
        self._trained: set[str] = set()
        self._swapped_in: tuple[int, Fingerprint] | None = None
        if run.is_global_zero and not is_sharded(run.trainer):
            run.on(Event.RESTORED, self._look_for_hooks)

    @property
    def still_in_place(self) -> bool:
        step, swapped = self._swapped_in or (-1, None)
        return bool(swapped and step == self._trainer.global_step and swapped.matches(self._now()[0]))

    def _look_for_hooks(self) -> None:
        if has_code_for(self._trainer, _BEFORE_STEP, but="WeightAveraging"):  # Its average is at hand in any case.
            self._run.on(Event.BEFORE_VALIDATION, self._start_validation, Order.EXIT)
            self._run.on(Event.EVAL_STEP, self._before_step, Order.TRACK)

    def _now(self) -> tuple[Fingerprint, Fingerprint]:
        module = self._trainer.lightning_module
        return Fingerprint(module.parameters()), Fingerprint(module.buffers())

    def _start_validation(self) -> None:
        module, optimizers = self._trainer.lightning_module, self._trainer.optimizers
        self._before = self._parameters.get(), Fingerprint(module.buffers())
        stepped = {id(each) for optimizer in optimizers for each in getattr(optimizer, "state", ())}
        self._trained = {
            name for name, each in module.named_parameters() if each.grad is not None or id(each) in stepped
        }

    def _before_step(self) -> None:
        if self._before is None:
            return
        before, now, self._before = self._before, self._now(), None
        self.seen = not all(old.matches(new) for old, new in zip(before, now, strict=True))
        self._swapped_in = None if before[0].matches(now[0]) else (self._trainer.global_step, now[0])
        self.exchanged = self._exchanged(self._trainer.lightning_module, before, now) if self.seen else {}

    def _exchanged(
        self, module: nn.Module, before: tuple[Fingerprint, ...], now: tuple[Fingerprint, ...]
    ) -> dict[str, str]:
        names = [name for name, _ in module.named_parameters()], [name for name, _ in module.named_buffers()]
        old, new = (
            {n: m for own, each in zip(names, pair, strict=True) for n, m in each.by_name(own).items()}
            for pair in (before, now)
        )
        changes = {name: (old.get(name, ""), mark) for name, mark in new.items() if old.get(name) != mark}
        by_change = {change: name for name, change in changes.items()}
        partners = {name: by_change[is_, was] for name, (was, is_) in changes.items() if (is_, was) in by_change}
        trained = self._trained or {name for name, each in module.named_parameters() if each.requires_grad}
        copies = tuple(
            {_prefix(name, other) for name, other in partners.items() if other in trained and name not in trained}
        )
        return {name: other for name, other in partners.items() if name.startswith(copies)}


def _prefix(name: str, other: str) -> str:
    """`name` without the parts at its end that `other` has too."""
    own, theirs = name.split("."), other.split(".")
    while len(own) > 1 and theirs and own[-1] == theirs.pop():
        own.pop()
    return name if len(own) == name.count(".") + 1 else ".".join(own) + "."
