"""What importing the package, and building a callback, does to Lightning."""

import json

import pytest

from tests.kit import ROOT
from tests.processes import run


@pytest.mark.slow
def test_each_order_of_imports():
    output = run(ROOT / "tests/bridge/fresh_imports.py")
    results = [json.loads(line.removeprefix("RESULT")) for line in output.splitlines() if line.startswith("RESULT")]
    silenced = {"said": True, "silenced": True}
    assert results == [
        {**silenced, "rebound": []},
        {**silenced, "rebound": []},
        silenced,
        silenced,
        {
            "at import": ["_parse_ckpt_path"],
            "FunctionHook, LogReducer": ["_parse_ckpt_path"],
            "IntervalCheckpoint": [
                *["_parse_ckpt_path", "get_extra_results", "launch", "save_checkpoint", "update_main_process_results"]
            ],
            "same signatures": True,
        },
        {"started from": [0, 2]},
    ], output
