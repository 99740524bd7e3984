"""Point a logger at a run that exists. Only its constructor can do that in public, and the user has called that."""

import os
import sys
from typing import Any

from lightning.fabric.utilities.logger import _convert_params, _flatten_dict
from lightning.pytorch import Trainer

from lightning_ckpt_hooks.bridge.callbacks import callbacks_of
from lightning_ckpt_hooks.bridge.compat import lightning_classes, require

_KINDS = {"CSVLogger": "csv", "TensorBoardLogger": "tensorboard", "WandbLogger": "wandb", "MLFlowLogger": "mlflow"}


def require_names(logger: Any) -> None:
    """Raises if this Lightning's logger lacks what the functions below touch."""
    match kind_of(logger):
        case "csv":
            require(logger, "_experiment _version _get_next_version _root_dir _name")
        case "tensorboard":
            require(logger, "_experiment _version _get_next_version _root_dir _name _default_hp_metric")
        case "wandb":
            require(logger, "_experiment _wandb_init _id _name")
        case "mlflow":
            require(logger, "_initialized _run_id _experiment_name _run_name _mlflow_client")


def kind_of(logger: Any) -> str:
    known = (kind for name, kind in _KINDS.items() if isinstance(logger, lightning_classes(f"loggers.{name}")))
    return next(known, type(logger).__name__)


def has_started(logger: Any) -> bool:
    if kind_of(logger) == "mlflow":
        return bool(logger._initialized)
    has_global_run = kind_of(logger) == "wandb" and getattr(sys.modules.get("wandb"), "run", None) is not None
    return has_global_run or logger._experiment is not None


def given_id(logger: Any) -> Any:
    """The version or id that it has, without making one. None if it is to choose its own."""
    if kind_of(logger) == "wandb":
        return logger._wandb_init["id"] or os.environ.get("WANDB_RUN_ID")
    return logger._run_id if kind_of(logger) == "mlflow" else logger._version


def is_named_for_the_job(logger: Any) -> bool:
    """Under SLURM, the Trainer gives its default logger the job's id as its version."""
    job = lightning_classes("plugins.environments.SLURMEnvironment")[0].job_id()
    return job is not None and getattr(logger, "_version", None) == job


def given_names(logger: Any) -> list[str | None]:
    """What the user has set to tell this run from others, beside an id."""
    own = vars(logger)
    if kind_of(logger) == "wandb":
        return [own.get("_wandb_init", {}).get("project"), own.get("_name")]
    if kind_of(logger) == "mlflow":
        return [own.get("_experiment_name"), own.get("_run_name")]
    return [logger.name, getattr(logger, "sub_dir", None)]


def set_id(logger: Any, value: Any) -> None:
    if kind_of(logger) == "wandb":
        logger._id = logger._wandb_init["id"] = value
    elif kind_of(logger) == "mlflow":
        logger._run_id = value
    else:
        logger._version = value


def set_folder(logger: Any, save_dir: str, name: str) -> None:
    """For a CSVLogger or a TensorBoardLogger."""
    vars(logger).update({key: save_dir for key in ("_root_dir", "_save_dir") if key in vars(logger)}, _name=name)


def next_version(logger: Any) -> int:
    return int(logger._get_next_version())


def open_csv(logger: Any, columns: list[str]) -> None:
    """Its writer would delete the file that it finds, and knows only the columns that it has written itself."""
    writers = lightning_classes("loggers.csv_logs.ExperimentWriter")
    for each in writers:
        require(each, "_check_log_dir_exists")
        each._check_log_dir_exists = lambda writer: None
    try:
        logger.experiment.metrics_keys = columns
    finally:
        for each in writers:
            del each._check_log_dir_exists


def skip_hp_metric(logger: Any) -> None:
    """A second placeholder at step 0 would make TensorBoard drop the values that were logged under that name."""
    logger._default_hp_metric = False


def mlflow_client(logger: Any) -> Any:
    """`experiment` would start a run."""
    return logger._mlflow_client


def flattened(params: Any) -> dict[str, Any]:
    """Hyperparameters under the names that MLFlowLogger gives them."""
    return _flatten_dict(_convert_params(params))


def config_savers(trainer: Trainer) -> list[Any]:
    """LightningCLI's callbacks that are yet to write the config beside the logs."""
    modules = (sys.modules.get(f"{name}.cli") for name in ("lightning.pytorch", "pytorch_lightning"))
    classes = tuple(each.SaveConfigCallback for each in modules if each)
    return [each for each in callbacks_of(trainer) if isinstance(each, classes) and not each.already_saved]
