"""Optimizers of other libraries, which `make test-data` installs."""

import importlib
import importlib.util
import sys


def optimizer_named(name):
    """A function that makes one from weights, ready to train."""
    module, _, kind = name.rpartition(".")
    if module.startswith("timm.") and not importlib.util.find_spec("torchvision"):
        for package in (
            "timm",
            "timm.optim",
        ):  # Only their `__init__` needs torchvision, which would bring another torch.
            if package not in sys.modules:
                sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    kind = getattr(importlib.import_module(module), kind)

    def make(weights):
        optimizer = kind(weights)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    return make
