import math

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ckpt_hooks import EarlyStopper, IntervalCheckpoint
from tests.kit import Model, contents, fit
from tests.ranks import on_ranks


def stopper(**options):
    return EarlyStopper(**{"monitor": "score", "mode": "max", **options})


@pytest.mark.parametrize(
    ("scores", "options", "min_epochs", "epochs"),
    [
        ([n / 100 for n in range(9)], {"baseline": 0.9}, 0, 3),
        ([0.5, 0.95, 0.9, 0.9, 0.9, 0.9], {"baseline": 0.9}, 0, 5),
        ([1, 2, 3, 3, 4], {"patience": 0}, 0, 4),
        ([0.0, -1, -1, -1], {"patience": 2}, 0, 3),
        ([1, 0.0, 0.5, 0.5, 0.5], {"patience": 2, "mode": "min"}, 0, 4),
        ([1, 2, 3], {"patience": 2, "mode": "min", "baseline": 0.0}, 0, 2),
        ([math.nan, 1, math.nan, math.inf, 5], {"patience": 2}, 0, 4),
        ([1, 1.05, 1.09, 2], {"patience": 2, "min_delta": 0.1}, 0, 3),
        ([5, 1, 1, 6, 7, 8, 9], {"patience": 1}, 4, 7),
        ([5, 1, 1, 1, 1, 1], {"patience": 1}, 4, 4),
    ],
)
def test_when_it_stops(scores, options, min_epochs, epochs):
    assert fit(stopper(**options), model=Model(scores), min_epochs=min_epochs).global_step == 4 * epochs


def test_it_stops_in_mid_epoch_and_says_why(capsys):
    assert fit(stopper(patience=2, baseline=0.5), model=Model([1, 1]), train=8, val_check_interval=2).global_step == 6
    assert capsys.readouterr().out == "Stopping early: score made no gain in 2 checks (best 1, baseline 0.5).\n"


def test_ranks_stop_together_on_the_global_value():
    def work(rank):
        return fit(stopper(patience=2), model=Model([[1, 2, 3, 4, 5], [9, 7, 5, 3, 1]][rank])).global_step

    assert on_ranks(work) == [12, 12]


@pytest.mark.parametrize("saver", [IntervalCheckpoint, lambda folder: ModelCheckpoint(folder, save_last=True)])
def test_the_wait_carries_over_and_a_stopped_run_stays_stopped(saver):
    def run(epochs, patience=3):
        return fit(
            stopper(patience=patience), saver("ckpts"), model=Model([5] + [1] * 9), max_epochs=epochs, ckpt_path="last"
        ).global_step

    assert (run(2), run(9)) == (8, 16)
    before = contents()
    assert run(9) == 16
    assert contents() == before
    assert run(9, patience=5) == 24
