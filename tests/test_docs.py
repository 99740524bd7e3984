"""Every code sample of the manual runs, given a `model` and its `data`."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest

import lightning_ckpt_hooks as hooks
from lightning_ckpt_hooks.cli import main
from tests.kit import ROOT, fit
from tests.ranks import on_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DIGITS = runpy.run_path(str(ROOT / "examples/digits.py"))


def samples(language):
    found = [
        (page.name, code) for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]
    return pytest.mark.parametrize("code", [code for _, code in found], ids=[name for name, _ in found])


@samples("python")
def test_python(code, request):
    if "s3://" in code:
        code = re.sub(r"s3://[\w/-]+", request.getfixturevalue("s3"), code)

    def work(rank):
        import lightning

        exec(code, {"L": lightning, "model": DIGITS["Classifier"](), "data": DIGITS["Digits"](256)})
        return "ran"

    assert set(on_ranks(work, size=2 if "devices=2" in code else 1)) == {"ran"}


@samples("yaml")
def test_configs(code):
    Path("hooks.yaml").write_text(code)
    assert hooks.build_callbacks("hooks.yaml")


def test_command_lines():
    lines = [line for page in PAGES for line in re.findall(r"^ckpt-hooks (.*)$", page.read_text(), re.M)]
    savers = (
        hooks.IntervalCheckpoint("ckpts"),
        hooks.BestCheckpoint("ckpts", monitor="val/acc", mode="max", save_top_k=3),
    )
    data = DIGITS["Digits"](256)
    fit(*savers, model=DIGITS["Classifier"](), train=data.train_dataloader(), val=data.val_dataloader(), max_epochs=3)
    assert {main(shlex.split(line, comments=True)) for line in lines} == {0}


def test_the_reference_is_what_the_docstrings_say():
    assert (ROOT / "docs/reference.md").read_text() == runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()


@pytest.mark.parametrize("name", [each for each in hooks.__all__ if each[0].isupper()])
def test_a_docstring_has_every_argument(name):
    kind = getattr(hooks, name)
    described = re.findall(r"^    (\w+): ", inspect.getdoc(kind), re.M)
    assert sorted(described) == sorted(inspect.signature(kind).parameters)


def test_the_examples_that_are_named_exist():
    paths = {path for page in PAGES for path in re.findall(r"examples/\w+\.\w+", page.read_text())}
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
