"""Scores that were measured in different ways are ranked apart. Which ranking does a score join, and which leads?"""

import math
from collections.abc import Collection, Iterable
from operator import attrgetter

from lightning_ckpt_hooks.formats.metadata import WHOLE, FileMetadata, Measure


def alike(measure: Measure, known: Collection[Measure]) -> Measure:
    """The measure of the ranking to join. A size that is unknown, as in the files of 0.1 and 0.2, fits any."""
    fitting = [each for each in known if each.limit == measure.limit and None in (each.samples, measure.samples)]
    return measure if measure in known or not fitting else fitting[-1]


def leading(entries: Iterable[FileMetadata]) -> Measure:
    """That of the newest score, unless it is from a part of what another was taken on, as in a launch for debugging."""
    measures = list(dict.fromkeys(each.measure for each in sorted(entries, key=attrgetter("order"), reverse=True)))
    return next((each for each in measures if not any(_is_part(each, other) for other in measures)), WHOLE)


def _is_part(small: Measure, large: Measure) -> bool:
    if small.limit != large.limit:
        return _width(small.limit) < _width(large.limit)
    return bool(small.samples and large.samples and 2 * small.samples <= large.samples)


def _width(limit: float | None) -> tuple[bool, float]:
    """A share of the batches is taken to be more than a count of them."""
    return (True, math.inf) if limit is None else (limit < 1, limit)
