"""How much training is left."""

import math

from lightning_ckpt_hooks.run.run import Run


def batches_left(run: Run) -> float:
    """Until `max_epochs` or `max_steps`. Infinite if neither tells."""
    trainer, left = run.trainer, math.inf
    if (max_epochs := _max_epochs(run)) is not None:
        left = (max_epochs - trainer.current_epoch) * trainer.num_training_batches - run.progress.batches_done_in_epoch
    if trainer.max_steps >= 0 and trainer.global_step:
        left = min(left, (trainer.max_steps - trainer.global_step) * _batches_per_step(run))
    return max(left, 0)


def total_epochs(run: Run) -> int | None:
    trainer, left = run.trainer, batches_left(run)
    if math.isinf(left) or math.isinf(trainer.num_training_batches):
        return _max_epochs(run)
    to_go = round(run.progress.batches_done_in_epoch + left)
    return trainer.current_epoch + math.ceil(to_go / trainer.num_training_batches)


def _max_epochs(run: Run) -> int | None:
    return None if run.trainer.max_epochs == -1 else run.trainer.max_epochs


def _batches_per_step(run: Run) -> float:
    trainer = run.trainer
    if trainer.lightning_module.automatic_optimization:
        return float(trainer.accumulate_grad_batches)
    return run.progress.batches_done / trainer.global_step
