from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.messages import warn
from lightning_ckpt_hooks.run.callback import RunCallback
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.torch_state.loader_parts import has_persistent_workers, parts, shares_its_epoch, takes_epoch


class SamplerEpochSetter(RunCallback):
    """Call `set_epoch` on every sampler, dataset and loader that has it, before its iterator starts.

    It looks inside wrappers, in the train and validation loaders. It warns where persistent workers miss the call.

    >>> setter = SamplerEpochSetter()
    """

    _of_a_run = "_warned", "_iterator_epoch"

    def _attach(self, run: Run) -> None:
        self._warned = False
        if run.is_fit:
            self._iterator_epoch: int | None = None
            run.on(Event.BEFORE_TRAIN_ITERATOR, partial(self._before_train, run), Order.TRACK)
        if run.stage in ("fit", "validate"):
            run.on(Event.BEFORE_VAL_ITERATOR, partial(self._before_validation, run), Order.TRACK)

    def _before_train(self, run: Run) -> None:
        self._iterator_epoch = run.progress.next_epoch
        self._set(run, run.loaders.train, self._iterator_epoch)

    def _before_validation(self, run: Run) -> None:
        self._set(run, run.loaders.evaluation, run.trainer.current_epoch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `estimated_stepping_batches` and the Tuner make the first iterator before the epoch is known.
        if (run := self._run) and (self._iterator_epoch or 0) != run.progress.next_epoch:
            self._before_train(run)
            run.loaders.make_train_iterator(stop_workers=True)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and self._iterator_epoch != trainer.current_epoch:
            self._set(self._run, self._run.loaders.train, trainer.current_epoch)

    def _set(self, run: Run, loaders: list[Any], epoch: int) -> None:
        for part in parts(*loaders, most=None):
            if takes_epoch(part):
                part.set_epoch(epoch)
            if has_persistent_workers(part) and not self._warned and run.is_global_zero:
                blind = [each for each in parts(part.dataset) if takes_epoch(each) and not shares_its_epoch(each)]
                if blind:
                    self._warned = True
                    warn(
                        f"{type(blind[0]).__name__}.set_epoch does not reach persistent workers, which keep their "
                        "first copy of the dataset. Pass `persistent_workers=False`, or share the epoch's memory."
                    )
