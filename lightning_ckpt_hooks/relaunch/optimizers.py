"""The optimizers and schedulers as `configure_optimizers` has made them, and a resume with new ones."""

import copy
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_ckpt_hooks.bridge.progress import Progress
from lightning_ckpt_hooks.relaunch.hyperparameters import Values, text_of

_NO_SETTINGS = {"params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable"}
_USUAL_SETTINGS = "lr", "weight_decay", "betas", "momentum", "eps"
_PLATEAU_STATE = "best", "num_bad_epochs", "cooldown_counter", "last_epoch"


class Configured:
    """Make this before a checkpoint's optimizer state is loaded."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._groups = [
            [{key: copy.deepcopy(each) for key, each in group.items() if key != "params"} for group in own.param_groups]
            for own in trainer.optimizers
        ]
        self.values: Values = {}
        self.lengths: Values = {}
        """The schedulers' whole numbers, such as `T_max`. They commonly follow from the length of training."""
        for number, optimizer in enumerate(trainer.optimizers):
            self.values[f"optimizer {number}"] = type(optimizer).__name__
            for index, group in enumerate(self._groups[number]):
                own = {key: each for key, each in group.items() if key not in _NO_SETTINGS} | _rate_of(group)
                self.values |= {_name(number, index, key): text_of(each) for key, each in own.items()}
        for number, config in enumerate(trainer.lr_scheduler_configs):
            self._describe(f"scheduler {number}", config.scheduler)
            self.values[f"scheduler {number}'s interval"] = f"{config.frequency} {config.interval}"

    def _describe(self, name: str, scheduler: Any) -> None:
        self.values[name] = type(scheduler).__name__
        for key, value in vars(scheduler).items():
            if key == "_schedulers":  # torch's SequentialLR and ChainedScheduler.
                for number, each in enumerate(value):
                    self._describe(f"{name}.{number}", each)
            elif key not in ("optimizer", "base_lrs", "last_epoch", "verbose") and (
                key == "_milestones" or key[0] != "_"
            ):
                items = value if isinstance(value, list | tuple | dict) else [value]
                place = self.lengths if all(type(each) is int for each in items) else self.values
                place[f"{name}'s {key.lstrip('_')}"] = text_of(value)

    def apply(self, earlier: Values | None, stored_schedulers: list[Any]) -> None:
        """In the place of loading the schedulers. `earlier` is the `values` that the loaded optimizers have."""
        for number, optimizer in enumerate(self._trainer.optimizers):
            own = [
                (config, stored_schedulers[at] if self._counts_alike(at, earlier, stored_schedulers) else {})
                for at, config in enumerate(self._trainer.lr_scheduler_configs)
                if config.scheduler.optimizer is optimizer
            ]
            are_plateaus = [isinstance(config.scheduler, ReduceLROnPlateau) for config, _ in own]
            is_replayed, has_plateaus, reduced = not all(are_plateaus), any(are_plateaus), []
            for index, (group, fresh) in enumerate(zip(optimizer.param_groups, self._groups[number], strict=False)):
                rate = copy.deepcopy(group.get("lr", 0))
                for key in fresh.keys() - _NO_SETTINGS:
                    name = _name(number, index, key)
                    if earlier.get(name) != self.values.get(name) if earlier else key in _USUAL_SETTINGS:
                        _set(group, key, fresh[key])
                for key in fresh.keys() & ({"lr", "initial_lr"} if is_replayed else {"initial_lr"}):
                    _set(group, key, fresh[key])
                base = earlier and earlier.get(_name(number, index, "lr"))
                if has_plateaus and base and float(base):  # The plateaus so far still count, and cannot be replayed.
                    reduced.append((group, float(rate) * (float(fresh.get("initial_lr", fresh["lr"])) / float(base))))
            self._catch_up(optimizer, len(self._groups[number]), own)
            for group, rate in reduced:
                _set(group, "lr", rate)

    def _counts_alike(self, number: int, earlier: Values | None, stored: list[Any]) -> bool:
        name = f"scheduler {number}'s interval"
        return number < len(stored) and (not earlier or earlier.get(name) == self.values[name])

    def _catch_up(self, optimizer: Any, count: int, schedulers: list[tuple[Any, dict[str, Any]]]) -> None:
        """Step each new scheduler as often as the old one was, which serves those that chain as well as the others."""
        groups, module = optimizer.param_groups, self._trainer.lightning_module
        optimizer.param_groups = groups[:count]  # A hook may have added groups, which the schedulers do not know yet.
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`")  # It comes before the optimizer's.
                for config, stored in schedulers:
                    if isinstance(config.scheduler, ReduceLROnPlateau):
                        vars(config.scheduler).update({key: stored[key] for key in _PLATEAU_STATE if key in stored})
                        continue
                    for _ in range(self._steps_of(config, stored)):
                        module.lr_scheduler_step(config.scheduler, None)
                    if isinstance(rates := getattr(config.scheduler, "base_lrs", None), list):
                        rates += stored.get("base_lrs", [])[len(rates) :]
        finally:
            optimizer.param_groups = groups

    def _steps_of(self, config: Any, stored: dict[str, Any]) -> int:
        """The old scheduler's own count. For one that has none, or is new, the count that Lightning's loop gives."""
        inner = stored if "last_epoch" in stored else (stored.get("_schedulers") or [{}])[0]
        if isinstance(done := inner.get("last_epoch"), int):
            return done - max(getattr(config.scheduler, "last_epoch", 0), 0)
        progress = Progress(self._trainer)
        return int((progress.logging_step if config.interval == "step" else progress.next_epoch) // config.frequency)


def _rate_of(group: dict[str, Any]) -> dict[str, Any]:
    """A scheduler has already changed `lr`, as to the start of a warm-up."""
    return {"lr": group["initial_lr"]} if "initial_lr" in group else {}


def _name(optimizer: int, group: int, key: str) -> str:
    return f"optimizer {optimizer}'s {key}" + (f" in group {group}" if group else "")


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(float(value))
    else:
        group[key] = copy.deepcopy(value)
