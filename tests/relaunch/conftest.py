import time
from types import SimpleNamespace

import pytest


@pytest.fixture
def new_years_eve(monkeypatch):
    """The day on which the dated names in these tests are recent."""
    noon = time.mktime((2026, 12, 31, 12, 0, 0, 0, 0, -1))
    monkeypatch.setattr(
        "lightning_ckpt_hooks.relaunch.dates.time", SimpleNamespace(**vars(time) | {"time": lambda: noon})
    )
