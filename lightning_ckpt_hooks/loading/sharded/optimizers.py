"""Keep ModelParallelStrategy from inventing optimizer state on save and load.

To dump or load an optimizer without state, torch first steps it with a learning rate of 0. That makes state for
exactly the parameters that require gradients, whatever the checkpoint has.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part
from lightning_ckpt_hooks.torch_state.submodules import uncompiled


class ShardedOptimizers:
    def __init__(self, run: Run) -> None:
        self._trainer = run.trainer
        run.on(Event.DUMP_OPTIMIZER, self._dump, Order.EXIT)
        run.keep("unstepped optimizers", Part(self._unstepped, self._restore))

    @contextmanager
    def expecting(self, names: Collection[str]) -> Iterator[None]:
        """In the block, the strategy loads state for these parameters, and for no others."""
        named = list(self._trainer.lightning_module.named_parameters(remove_duplicate=False))
        expected = {id(each) for name, each in named if uncompiled(name) in names}
        flags = [(each, each.requires_grad) for _, each in named]
        for optimizer in self._trainer.optimizers:
            optimizer.state.clear()
            optimizer.zero_grad()
        for parameter, _ in flags:
            parameter.requires_grad = id(parameter) in expected
        try:
            yield
        finally:
            for parameter, flag in flags:
                parameter.requires_grad = flag

    def _dump(self, dump: Callable[[], Any], optimizer: Optimizer) -> Any:
        """Clear state that the dump created. The checkpoint keeps it, since stock Lightning needs it to resume."""
        had_state = bool(optimizer.state)
        dumped = dump()
        if not had_state:
            optimizer.state.clear()
        return dumped

    def _unstepped(self) -> list[int] | None:
        return [index for index, each in enumerate(self._trainer.optimizers) if not each.state] or None

    def _restore(self, unstepped: list[int] | None) -> None:
        for index, optimizer in enumerate(self._trainer.optimizers):
            if index in (unstepped or ()):
                optimizer.state.clear()
