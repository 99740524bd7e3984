import importlib

import pytest
from lightning.pytorch.loggers import TensorBoardLogger


@pytest.fixture(scope="package", autouse=True)
def imported_once(tmp_path_factory):
    """Ranks are forked, and each would spend seconds on these imports."""
    logger = TensorBoardLogger(tmp_path_factory.mktemp("logs"))
    logger.log_hyperparams({})
    logger.finalize("success")
    for name in "torch.distributed.checkpoint.state_dict", "torch.distributed.elastic.multiprocessing":
        importlib.import_module(name)
