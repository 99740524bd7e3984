"""Run by test_import.py. Each case is a fork that has imported torch, and nothing of Lightning's."""

import importlib
import inspect
import json
import logging
import os
import sys
import traceback
import warnings

import torch
import torch._dynamo
import torchmetrics  # noqa: F401  These are slow to import, so the cases share them.


def import_ours():
    from lightning_ckpt_hooks import BestCheckpoint, build_callbacks  # noqa: F401


def logging_of(name):
    package, said = importlib.import_module(name), []
    handler = logging.Handler()
    handler.emit = said.append
    logging.getLogger(name).addHandler(handler)
    package.Trainer(logger=False)
    spoke = any("GPU available" in each.getMessage() for each in said)
    logging.getLogger(name).setLevel(logging.ERROR)
    for other in "lightning.pytorch", "pytorch_lightning":
        logging.getLogger(other).addHandler(handler)
    said.clear()
    package.Trainer(logger=False)
    return {"said": spoke, "silenced": not said}


def lightning_first(name):
    importlib.import_module(name)
    shared = vars(sys.modules["lightning_utilities.core.rank_zero"])
    before = {**shared, "formatwarning": warnings.formatwarning}
    import_ours()
    after = {**shared, "formatwarning": warnings.formatwarning}
    return {"rebound": [key for key in before if before[key] is not after[key]], **logging_of(name)}


def ours_first(name):
    import_ours()
    return logging_of(name)


def wrapped_methods():
    import lightning.pytorch  # noqa: F401

    modules = [each for name, each in sys.modules.items() if name.startswith("lightning.")]
    classes = {each for module in modules for each in vars(module).values() if inspect.isclass(each)}
    before = {(kind, name): each for kind in classes for name, each in vars(kind).items() if inspect.isfunction(each)}

    def changed():
        return sorted(name for (kind, name), each in before.items() if vars(kind)[name] is not each)

    import lightning_ckpt_hooks as hooks

    for name in hooks.__all__:
        getattr(hooks, name)
    result = {"at import": changed()}
    hooks.FunctionHook(print, position="after_iter"), hooks.LogReducer()
    result["FunctionHook, LogReducer"] = changed()
    hooks.IntervalCheckpoint(), hooks.IntervalCheckpoint()
    result["IntervalCheckpoint"] = changed()
    pairs = [(vars(kind)[name], each) for (kind, name), each in before.items() if vars(kind)[name] is not each]
    same = [new.__wrapped__ is old and inspect.getfullargspec(new) == inspect.getfullargspec(old) for new, old in pairs]
    return {**result, "same signatures": all(same)}


def first_imported_in_configure_callbacks():
    import lightning.pytorch as L

    class Late(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def configure_callbacks(self):
            from lightning_ckpt_hooks import IntervalCheckpoint

            return IntervalCheckpoint("ckpts")

        def on_train_start(self):
            with open("starts", "a") as starts:
                starts.write(str(self.global_step))

        def training_step(self, batch):
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    for epochs in 1, 2:
        in_fork(lambda epochs=epochs: L.Trainer(max_epochs=epochs, logger=False).fit(Late(), [0, 0], ckpt_path="last"))
    with open("starts") as starts:
        return {"started from": list(map(int, starts.read()))}


def in_fork(case, *args):
    if (child := os.fork()) == 0:
        try:
            if result := case(*args):
                print("\nRESULT" + json.dumps(result), flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.waitpid(child, 0)


if __name__ == "__main__":
    for case in lightning_first, ours_first:
        for package in "lightning.pytorch", "pytorch_lightning":
            in_fork(case, package)
    in_fork(wrapped_methods)
    in_fork(first_imported_in_configure_callbacks)
