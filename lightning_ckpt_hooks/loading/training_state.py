"""Put the step count and the optimizers of another run's file into a Trainer that is about to start."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import builtin_callbacks
from lightning_ckpt_hooks.bridge.restart import set_global_step
from lightning_ckpt_hooks.loading.optimizer_states import pair_up
from lightning_ckpt_hooks.messages import listed, warn


def step_in(content: dict[str, Any]) -> Any:
    return content.get("global_step", content.get("last_iter"))


def require_training_state(trainer: Trainer, content: dict[str, Any], source: str) -> None:
    if step_in(content) is None:
        raise ValueError(f"{source} has no step count (`global_step` or `last_iter`). Pass `resume=False`.")
    pair_up(trainer.optimizers, content, source)


def load_training_state(trainer: Trainer, content: dict[str, Any], source: str) -> None:
    states, unused = pair_up(trainer.optimizers, content, source)
    trainer.strategy.load_optimizer_state_dict({"optimizer_states": states})
    if unused and trainer.is_global_zero:
        warn(
            f"{source} has optimizer state that was not restored: {listed(unused)}. A named state goes to the "
            "optimizer whose parameters have its shapes, and only where no other state or optimizer has them too."
        )
    for config, state in zip(trainer.lr_scheduler_configs, content.get("lr_schedulers", ()), strict=False):
        config.scheduler.load_state_dict(state)
    if (precision := type(trainer.precision_plugin).__qualname__) in content:
        trainer.precision_plugin.load_state_dict(content[precision])
    if "current_model_state" in content:
        for averaging in builtin_callbacks(trainer, "WeightAveraging"):
            averaging.on_load_checkpoint(trainer, trainer.lightning_module, content)
    if "loops" in content:
        trainer.fit_loop.load_state_dict(content["loops"]["fit_loop"])
    else:
        set_global_step(trainer, int(step_in(content)))
