"""Which files stay, with no file system."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_ckpt_hooks.directory.catalog import best_first
from lightning_ckpt_hooks.directory.retention import KeepBest, KeepLatest, surplus
from lightning_ckpt_hooks.directory.series import Kind, Series
from lightning_ckpt_hooks.formats.metadata import FileMetadata
from lightning_ckpt_hooks.policy.scores import Monitor

seeded = settings(derandomize=True, database=None, max_examples=200, deadline=None)


def exists(file):
    return True


def after_saving(file, series, keep):
    thorough, series = not series.has_grown, series.plus(file)
    for each in surplus(keep, Kind.of(file), {Kind.of(file): series}, tuple, exists, thorough=thorough):
        series = series.minus(each)
    return series


@seeded
@given(
    st.lists(st.sampled_from([0.0, 1.0, -2.0, 3.0, math.nan, math.inf, -math.inf]), max_size=12),
    st.sampled_from(["max", "min"]),
    st.sampled_from(["first", "last"]),
    st.integers(1, 4),
)
def test_the_saver_and_the_catalog_rank_as_sorting_all_scores_does(scores, mode, ties, top_k):
    keep, kept = KeepBest(Monitor("m", mode, ties=ties), top_k), Series()
    files = [
        FileMetadata(f"{order}.ckpt", 0, order, order, monitor="m", mode=mode, ties=ties, score=score)
        for order, score in enumerate(scores)
    ]
    for file in files:
        if keep.admits(file.score, kept, exists):
            kept = after_saving(file, kept, keep)
    finite = [each for each in files[:: 1 if ties == "first" else -1] if math.isfinite(each.score)]
    expected = sorted(finite, key=lambda each: each.score, reverse=mode == "max")
    assert list(kept.by_rank) == expected[:top_k]
    assert best_first(finite) == expected


@seeded
@given(st.integers(1, 200), st.integers(1, 5) | st.integers(60, 70), st.integers(0, 7))
def test_the_newest_and_the_milestones_stay(count, last, milestone):
    kept = Series()
    for step in range(1, count + 1):
        kept = after_saving(FileMetadata(f"{step}.ckpt", 0, step, step), kept, KeepLatest(last, milestone))
    expected = [step for step in range(1, count + 1) if step > count - last or (milestone and step % milestone == 0)]
    assert [each.step for each in kept.by_age] == expected
