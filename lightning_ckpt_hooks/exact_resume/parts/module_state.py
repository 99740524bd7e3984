"""What training changes in a module that its checkpoint does not hold."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.restart import Phase
from lightning_ckpt_hooks.bridge.strategies import is_sharded
from lightning_ckpt_hooks.exact_resume.buffers import made_buffers, set_buffer, size_of
from lightning_ckpt_hooks.exact_resume.part import MAX_BYTES, ResumePart, SavedState
from lightning_ckpt_hooks.exact_resume.parted_buffers import PartedBuffers
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.copies import copied_to, plain
from lightning_ckpt_hooks.torch_state.digests import digests, has_digest
from lightning_ckpt_hooks.torch_state.submodules import by_uncompiled_name, uncompiled

_LARGE_BYTES = 1 << 16
_RATES = "p", "momentum", "drop_prob"
"""The attributes of dropout, BatchNorm and stochastic depth that schedules commonly change."""


class ModuleState(ResumePart):
    """Flags that hooks have switched since training began, and buffers that differ between ranks."""

    def __init__(self, run: Run, parted: PartedBuffers) -> None:
        self._trainer, self._module, self._progress = run.trainer, run.trainer.lightning_module, run.progress
        self._parted = parted
        self._weights: list[tuple[str, Any, bool]] = []
        self._modules: list[tuple[str, Any, bool]] = []
        self._rates: list[tuple[str, Any, str, Any]] = []
        run.on(Event.EPOCH_START, self._start, Order.TRACK)
        self._large: dict[str, str] = {}
        """The digests of rank 0's large buffers. Most are constants, which no other rank needs to keep."""
        if is_sharded(run.trainer):
            large = {name: each for name, each in self._plain_buffers().items() if each.nbytes > _LARGE_BYTES}
            self._large = run.ranks.broadcast(digests(large))

    def _start(self) -> None:
        """Only what changes after `on_train_start` is kept, so that the next launch can freeze other parts."""
        if self._modules:
            return
        self._weights = [(name, each, each.requires_grad) for name, each in self._module.named_parameters()]
        self._modules = [(name, each, each.training) for name, each in self._module.named_modules()]
        rates = ((name, each, rate, vars(each).get(rate)) for name, each, _ in self._modules for rate in _RATES)
        self._rates = [each for each in rates if type(each[-1]) in (int, float)]

    def capture(self, phase: Phase, reasons: list[str]) -> dict[str, Any]:
        modules = [] if phase == "validation_ending" else self._modules  # Validation has set eval mode.
        state: dict[str, Any] = {
            "requires_grad": {name: not was for name, each, was in self._weights if each.requires_grad != was},
            "training": {name: not was for name, each, was in modules if each.training != was},
            "rates": {
                f"{name}.{rate}": now
                for name, each, rate, was in self._rates
                if type(now := vars(each)[rate]) in (int, float) and now != was
            },
            "buffers": {},
            "syncs_buffers": True,
        }
        ddp = self._trainer.model
        if isinstance(ddp, DistributedDataParallel):
            state["syncs_buffers"] = ddp.require_forward_param_sync
            # Manual optimization and accumulation keep DDP from sending rank 0's buffers at the next step.
            apart = not self._module.automatic_optimization or self._progress.accumulating
            apart, ignored = apart or not ddp.broadcast_buffers, set(map(uncompiled, ddp.parameters_to_ignore))
            if self._trainer.global_rank and (apart or ignored):
                buffers = made_buffers(self._module)
                own = {name: each for name, each in buffers.items() if apart or uncompiled(name) in ignored}
                state["buffers"] = self._within_limit(own, reasons)
        elif self._trainer.world_size > 1 and is_sharded(self._trainer):
            # Sharded strategies never broadcast buffers, and Lightning saves each one from an arbitrary rank.
            buffers = self._plain_buffers()
            alike = digests({name: each for name, each in buffers.items() if name in self._large}).items()
            constant = dict(alike & self._large.items())
            state["buffers"] = self._within_limit(
                {n: each for n, each in buffers.items() if n not in constant}, reasons
            )
        return {"module": state}

    def _plain_buffers(self) -> dict[str, Any]:
        return {name: each for name, each in self._module.named_buffers() if has_digest(each)}

    def _within_limit(self, buffers: dict[str, Any], reasons: list[str]) -> dict[str, Any]:
        if self._trainer.world_size * size_of(buffers.values()) > MAX_BYTES:
            reasons.append("the ranks' own buffers were too large to keep")
            return {}
        return {name: plain(each) for name, each in buffers.items()}

    def to_stored(self, captured: dict[str, Any]) -> dict[str, Any]:
        state, reasons = captured["module"], list(captured["reasons"])
        if not state["syncs_buffers"] and (parted := self._parted.own()):
            state = {**state, "buffers": self._within_limit(parted, reasons) | state["buffers"]}
        return {"module": copied_to(state, "cpu"), "reasons": list(dict.fromkeys(reasons))}

    def restore(self, saved: SavedState) -> None:
        self._start()
        state = saved.own["module"]
        trainable, modes, buffers = (
            by_uncompiled_name(state[k].items()) for k in ("requires_grad", "training", "buffers")
        )
        for name, weight, _ in self._weights:
            weight.requires_grad = trainable.get(uncompiled(name), weight.requires_grad)
        for name, module, _ in self._modules:
            module.training = modes.get(uncompiled(name), module.training)
        rates = by_uncompiled_name(state["rates"].items())
        for name, module, rate, _ in self._rates:
            vars(module)[rate] = rates.get(uncompiled(f"{name}.{rate}"), vars(module)[rate])
        owners = by_uncompiled_name(self._module.named_modules())
        for key, buffer in buffers.items():
            path, _, name = key.rpartition(".")
            if path in owners and name in owners[path]._buffers:
                set_buffer(owners[path], name, buffer, self._trainer.strategy.root_device)
        if isinstance(self._trainer.model, DistributedDataParallel):
            self._trainer.model.require_forward_param_sync = state["syncs_buffers"]
