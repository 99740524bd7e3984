"""The package as users get it: in a new environment, outside the checkout, beside the oldest Lightning."""

import os
import shutil
import sys
import venv

import pytest

from tests.kit import ROOT
from tests.processes import run


@pytest.mark.install
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("source", "lightning"), [("wheel", "lightning==2.5.*"), ("git", "lightning==2.6.*")])
def test_it_installs_upgrades_nothing_and_runs_the_demo(source, lightning):
    venv.create("env", with_pip=True)

    def pip(*arguments):
        return run("-m", "pip", *arguments, python="env/bin/python", timeout=1200)

    def installed():
        return {line for line in pip("freeze").splitlines() if "==" in line}

    pip("install", "--quiet", os.environ.get("TORCH", "torch"), lightning, "scikit-learn", "tensorboard")
    before = installed()
    if source == "wheel":
        run("-m", "build", "--outdir", "dist", ROOT, python=sys.executable)
    pip(
        "install",
        *[f"dist/{name}" for name in os.listdir("dist") if name.endswith(".whl")]
        if source == "wheel"
        else [f"git+file://{ROOT}"],
    )
    assert before <= installed()
    assert not any(line.startswith("rich==") for line in installed())

    shutil.copy(ROOT / "examples/digits.py", ".")
    assert "Test accuracy of the best checkpoint: 9" in run("digits.py", python="env/bin/python")
    assert "best" in run("ls", "runs/digits/checkpoints", python="env/bin/ckpt-hooks")
    typed = "import importlib.resources as r; print(r.files('lightning_ckpt_hooks').joinpath('py.typed').is_file())"
    assert run("-c", typed, python="env/bin/python") == "True\n"
    shutil.rmtree("env")
