import pytest

from tests.campaign.draws import draw, plain_draw
from tests.campaign.trial import mismatches
from tests.kit import LIGHTNING


@pytest.mark.skipif(LIGHTNING < (2, 6), reason="the draws depend on the callbacks that Lightning has")
@pytest.mark.parametrize(
    "drawn",
    [*map(plain_draw, [3, 15, 19, 23, 25, 38, 77, 87, 96, 253, 470, 1000, 1001]), *map(draw, [38, 370])],
    ids=lambda drawn: str(drawn.seed),
)
def test_a_run_with_kills_ends_as_one_without(tmp_path, drawn):
    assert mismatches(drawn, tmp_path) == {}
