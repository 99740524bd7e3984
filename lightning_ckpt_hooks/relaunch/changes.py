"""`on_change`: what `"last"` does with a file that was saved with other settings."""

from collections.abc import Callable
from typing import Any

from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.finders import tuned_names
from lightning_ckpt_hooks.messages import log, warn
from lightning_ckpt_hooks.relaunch.hyperparameters import Values, described, differences
from lightning_ckpt_hooks.relaunch.job import Job
from lightning_ckpt_hooks.relaunch.launch import Launch, refusal
from lightning_ckpt_hooks.relaunch.optimizers import Configured
from lightning_ckpt_hooks.run.run import Run
from lightning_ckpt_hooks.run.state import Part

_FOLLOW_THE_LENGTH = "T_max", "total_steps"


class Changes:
    """Settings are noted as a launch begins, so what training does to them is no change."""

    def __init__(self, run: Run, launch: Launch) -> None:
        self._run, self._trainer, self._launch = run, run.trainer, launch
        self._configured: Configured | None = None
        self._asked: dict[str, Any] = {}
        self._stored: dict[str, Any] | None = None
        self._in_effect: dict[str, Any] | None = None
        """Those that the optimizers have, where they are not this launch's."""
        self._checkpoint: dict[str, Any] = {}
        self._loaded: dict[str, Any] | None = None
        run.keep("settings", Part(self._capture, self._restore))
        run.on(Event.OPTIMIZERS_MADE, self._note_optimizers)
        run.on(Event.STATE_LOADED, self._note_checkpoint)
        run.on(Event.LOAD_CHECKPOINT, self._hold_schedulers_back, Order.EXIT)
        run.on(Event.RESTORED, self._load_schedulers, Order.TRACK)

    def _note_optimizers(self) -> None:
        self._configured = Configured(self._trainer)
        trainer, launch = self._trainer, self._launch
        self._asked = {
            "hyperparameters": launch.identity.hyperparameters,
            "optimizers": self._configured.values,
            "lengths": self._configured.lengths,
            "extent": [trainer.max_epochs, trainer.max_steps, trainer.world_size, trainer.accumulate_grad_batches],
        }

    def _capture(self) -> dict[str, Any] | None:
        if self._configured is None:
            return self._stored
        return {"asked": self._asked, "in_effect": self._in_effect, "job": self._launch.job.to_stored()}

    def _restore(self, stored: dict[str, Any] | None) -> None:
        self._stored = stored

    def _note_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._checkpoint = checkpoint

    def _hold_schedulers_back(self, load: Callable[[], None], weights_only: bool | None) -> None:
        """Lightning would load their state before we can compare the settings, even into schedulers of another kind."""
        load()
        checkpoint, self._checkpoint = self._checkpoint, {}
        if "lr_schedulers" not in checkpoint:
            return
        owners = self._trainer.lightning_module, self._trainer.datamodule  # type: ignore[attr-defined]
        keys = [getattr(each, "CHECKPOINT_HYPER_PARAMS_KEY", "") for each in owners]
        self._loaded = {
            "schedulers": checkpoint["lr_schedulers"],
            "hyperparameters": [
                (checkpoint[key], each.hparams) for key, each in zip(keys, owners, strict=True) if key in checkpoint
            ],
        }
        checkpoint["lr_schedulers"] = []

    def _load_schedulers(self) -> None:
        """The optimizers have been loaded, and nothing has been written."""
        if self._loaded is None or self._configured is None:
            return
        loaded, self._loaded = self._loaded, None
        in_effect = self._stored and (self._stored["in_effect"] or self._stored["asked"])
        is_last = self._run.load_request.alias == "last"
        if is_last and self._run.ranks.on_rank_zero(lambda: self._applies(loaded, in_effect)):
            self._configured.apply(in_effect and in_effect["optimizers"], loaded["schedulers"])
            return
        self._in_effect = None if in_effect == self._asked else in_effect
        for config, state in zip(self._trainer.lr_scheduler_configs, loaded["schedulers"], strict=False):
            config.scheduler.load_state_dict(state)

    def _applies(self, loaded: dict[str, Any], in_effect: dict[str, Any] | None) -> bool:
        """Raises, or says what is to be said. Returns whether the new settings are to be applied."""
        source, choice = self._run.state.source, self._launch.on_change
        if choice == "apply":
            return self._can_apply(in_effect)
        if choice == "ignore":
            return False
        if self._stored:
            changes, lengths = self._changes(self._stored["asked"])
        else:  # What training has done to the hyperparameters of such a file cannot be told from a change.
            pairs = [differences(described(old), described(new)) for old, new in loaded["hyperparameters"]]
            changes, lengths = [text for each in pairs for name, text in each.items() if name not in self._tuned], []
        is_restart = self._launch.restarts(Job.from_stored(self._stored and self._stored["job"]))
        if changes and self._stored and choice == "error" and not is_restart:
            raise refusal(source, changes)
        if changes or lengths:
            warn(
                f"{source} was saved with other settings: {'; '.join(changes + lengths)}. Training goes on from it, "
                "with its optimizers and schedules. To take the new ones, use "
                '`IntervalCheckpoint(on_change="apply")`. If this is another experiment, give it its own `dirpath`.'
            )
        return False

    def _can_apply(self, in_effect: dict[str, Any] | None) -> bool:
        if in_effect is None:
            return True
        changes, lengths = self._changes(in_effect)
        for number in range(len(self._trainer.optimizers)):
            old, new = (each["optimizers"].get(f"optimizer {number}") for each in (in_effect, self._asked))
            if old != new:
                raise ValueError(
                    f"{self._run.state.source} has the state of {old}, which {new} cannot go on from. To start it from "
                    "those weights, load them with CheckpointLoader, and give the run its own `dirpath`."
                )
        if changes or lengths:
            log.info(f"Going on with new settings: {'; '.join(changes + lengths)}.")
        return bool(changes or lengths) or in_effect["extent"] != self._asked["extent"]

    def _changes(self, old: dict[str, Any]) -> tuple[list[str], list[str]]:
        """In words: the changes, and those to a schedule that follow from the length of training."""
        new, tuned = self._asked, self._tuned
        changes = differences(old["hyperparameters"], new["hyperparameters"])
        changes |= _in_both(old["optimizers"], new["optimizers"])
        lengths = _in_both(old["lengths"], new["lengths"])
        if old["extent"] == new["extent"]:
            changes |= {name: lengths.pop(name) for name in list(lengths) if not name.endswith(_FOLLOW_THE_LENGTH)}
        is_tuned = "lr" in tuned
        own = (text for name, text in changes.items() if name not in tuned and not (is_tuned and "'s lr" in name))
        return list(own), list(lengths.values())

    @property
    def _tuned(self) -> set[str]:
        return tuned_names(self._trainer)


def _in_both(old: Values, new: Values) -> dict[str, str]:
    """A new release of torch may add a setting. A whole optimizer or scheduler that is added does count."""
    return {
        name: text for name, text in differences(old, new).items() if "'s " not in name or (name in old and name in new)
    }
