import math
from collections import namedtuple
from datetime import timedelta

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks.policy import arguments
from lightning_ckpt_hooks.policy.naming import Template, free_name, safe
from lightning_ckpt_hooks.policy.retention import Retention
from lightning_ckpt_hooks.policy.scores import Monitor

File = namedtuple("File", "order score step")
seeded = settings(derandomize=True, database=None, max_examples=200, deadline=None)


@seeded
@given(
    st.lists(st.sampled_from([0.0, 1.0, -2.0, 3.0, math.nan, math.inf, -math.inf]), max_size=12),
    st.sampled_from(["max", "min"]),
    st.sampled_from(["first", "last"]),
    st.integers(1, 4),
)
def test_the_top_k_is_what_sorting_all_scores_gives(scores, mode, ties, top_k):
    monitor, kept = Monitor("m", mode, ties=ties), []
    files = [File(order, score, 0) for order, score in enumerate(scores)]
    for file in files:
        if (losers := monitor.displaced(file.score, kept, top_k)) is not None:
            kept = sorted([each for each in kept if each not in losers] + [file], key=monitor.rank)
    finite = [each for each in files[:: 1 if ties == "first" else -1] if math.isfinite(each.score)]
    assert kept == sorted(finite, key=lambda each: each.score, reverse=mode == "max")[:top_k]


@seeded
@given(st.integers(1, 200), st.integers(1, 5) | st.integers(60, 70), st.integers(0, 7))
def test_retention_keeps_the_newest_and_the_milestones(count, last, milestone):
    kept = []
    for step in range(1, count + 1):
        expired = Retention(last, milestone).expired(kept, lambda each: True, pruned=True)
        kept = [each for each in kept if each not in expired] + [File(step, 0, step)]
    expected = [step for step in range(1, count + 1) if step > count - last or (milestone and step % milestone == 0)]
    assert [each.step for each in kept] == expected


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
    assert Template(template).render(3, 40, {"val.loss": 0.25}) + ".ckpt" == ModelCheckpoint(
        filename=template
    ).format_checkpoint_name(values)


@pytest.mark.parametrize(
    "value", [timedelta(minutes=90), 5400, "5400", "1h30m", "90 min", "1.5 Hours", "01:30:00", "00:01:30:00"]
)
def test_durations(value):
    assert arguments.duration("time", value) == 5400
