"""What the user's own hooks do to the train data, as far as their code and a checkpoint's load show it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.exact_resume.part import owners_of
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.attribute_use import AttributeUse
from lightning_ckpt_hooks.torch_state.attributes import holders, is_a, own_fields
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch

_PROGRESS_NAMES = {"global_step", "batch_idx", "total_batch_idx", "batch_progress"}


def reads_progress(roots: list[Any]) -> bool:
    """Whether these functions or objects read how far the Trainer is."""
    return bool(CodeSearch(roots, (), forwards=False).names & _PROGRESS_NAMES)


class UsersCode:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self.has_restored_a_number = False
        """Loading has changed an int in the module or the datamodule. It may be a data position."""
        run.on(Event.LOAD_CHECKPOINT, self._load, Order.EXIT)

    def _load(self, load: Callable[[], None], weights_only: bool | None) -> None:
        before = self._numbers()
        load()
        self.has_restored_a_number = before != self._numbers()

    def _numbers(self) -> dict[str, int]:
        owners = holders(owners_of(self._run)).items()
        return {f"{path}.{n}": each for path, one in owners for n, each in own_fields(one).items() if type(each) is int}

    @cached_property
    def builds_by_step(self) -> bool:
        """Whether `train_dataloader` reads how far the Trainer is."""
        return reads_progress([self._run.loaders.train_hook])

    def fills_a_queue_of(self, streams: list[Any]) -> bool:
        module = self._trainer.lightning_module
        in_steps, in_streams = (
            {id(each) for each in CodeSearch(roots, (), forwards=False).things if is_a(each, "Queue")}
            for roots in ([module.training_step, module.on_train_batch_end], streams)
        )
        return bool(in_steps & in_streams)

    def names_in_epoch_hooks(self, datasets: list[Any], *, after_epoch: bool) -> set[str]:
        """The attributes that epoch hooks may change. With `after_epoch`, not those that the next epoch resets."""
        owners, given = [self._trainer.lightning_module, *callbacks_of(self._trainer)], [self._trainer, *datasets]
        at_start, at_end = (
            AttributeUse(CodeSearch([getattr(each, hook) for each in owners], given, forwards=False).functions)
            for hook in ("on_train_epoch_start", "on_train_epoch_end")
        )
        names = {name for use in (at_start, at_end) for name in use.read | use.assigned | use.added_to}
        return names - at_start.set_anew if after_epoch else names
