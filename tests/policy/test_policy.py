from datetime import timedelta

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks import IntervalCheckpoint
from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.naming import free_name, safe

seeded = settings(derandomize=True, database=None, max_examples=200, deadline=None)


@seeded
@given(st.integers(0, 300), st.sets(st.integers(0, 300), max_size=3))
def test_a_free_name_follows_a_taken_one_and_is_the_first_among_few(count, holes):
    names = ["m.ckpt", *(f"m-v{number}.ckpt" for number in range(1, 999))]
    taken = {names[number] for number in range(count) if number not in holes}
    found, first = names.index(free_name("m", ".ckpt", lambda name: name not in taken)), min({count, *holes})
    assert found == first if first < 64 else found in {count, *holes} and names[found - 1] in taken


@seeded
@given(st.text(min_size=1))
def test_a_safe_name_is_one_visible_file_name(text):
    name = safe(text)
    assert name
    assert not (name.startswith(".") or {"/", "\\", "\0"} & set(name))
    assert len(name.encode()) <= 200


@pytest.mark.parametrize("template", ["{epoch}-{step}", "m-{epoch:02d}-{val.loss:.3f}", "{absent:.2f}", "plain"])
def test_templates_read_as_in_lightning(template):
    values = {"epoch": torch.tensor(3), "step": torch.tensor(40), "val.loss": torch.tensor(0.25)}
    ours, stock = IntervalCheckpoint("ckpts", filename=template), ModelCheckpoint("ckpts", filename=template)
    assert ours.format_checkpoint_name(values) == stock.format_checkpoint_name(values)


@pytest.mark.parametrize(
    "value", [timedelta(minutes=90), 5400, "5400", "1h30m", "90 min", "1.5 Hours", "01:30:00", "00:01:30:00"]
)
def test_durations(value):
    assert arguments.duration("time", value) == 5400
