"""Writes reference.md from the docstrings. The page is committed, so that it can be read in the repository too."""

import inspect
import re
import textwrap
from pathlib import Path

import lightning_ckpt_hooks as hooks

HEAD = """# Reference

<!-- `make docs` writes this page from the docstrings. Edit those. -->

Every name here is imported from `lightning_ckpt_hooks`, and all else is private. Constructors check their arguments
and touch no disk. A subclass need not call `super()` in `setup`, `teardown` or the checkpoint hooks. A copy or a
pickle of a callback holds its arguments and nothing of a run."""


def signature(name, thing):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return name + str(inspect.Signature([each for each in parameters if each.name != "self"])).replace("'", '"')


def section(name):
    thing = getattr(hooks, name)
    text, _, arguments = inspect.getdoc(thing).partition("\n\nArgs:\n")
    yield f"## {name}"
    yield f"```text\n{textwrap.fill(signature(name, thing), 100, subsequent_indent='    ')}\n```"
    yield from (f"```pycon\n{each}\n```" if each.startswith(">>>") else each for each in text.split("\n\n"))
    rows = re.findall(r"^    (\w+): (.*)", re.sub(r"\n {8}", " ", arguments), re.M)
    if rows:
        yield "\n".join(["| Argument | Meaning |", "| --- | --- |", *(f"| `{key}` | {words} |" for key, words in rows)])
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        if inspect.isfunction(member) and member.__doc__ and not key.startswith(("_", "on_")):
            yield f"`{signature(key, member)}`: {inspect.getdoc(member)}"


def page():
    first = ["IntervalCheckpoint", "BestCheckpoint"]
    return (
        "\n\n".join([HEAD, *(each for name in dict.fromkeys(first + hooks.__all__) for each in section(name))]) + "\n"
    )


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page())
