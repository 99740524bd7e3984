import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torchmetrics import MeanMetric

from lightning_ckpt_hooks import BestCheckpoint, EarlyStopper, IntervalCheckpoint, PeriodicEvaluation, list_checkpoints
from tests.kit import ListLogger, Model, at, count_in, fit
from tests.ranks import launch, on_ranks


def evaluation(fn=lambda module: module.current_epoch, **options):
    return PeriodicEvaluation(fn, name="probe", **options)


@pytest.mark.parametrize(
    ("after", "every", "epochs"), [(2, 2, [1, 3, 5]), (1, 1, range(7)), (3, 2, [2, 4, 6]), (1, 0, [])]
)
def test_schedule_across_a_resume(after, every, epochs, capsys):
    logger = ListLogger()
    for limit in {"max_steps": 12}, {"max_epochs": 7}:
        fit(
            evaluation(after_epochs=after, every_n_epochs=every),
            IntervalCheckpoint("ckpts"),
            logger=logger,
            ckpt_path="last",
            **limit,
        )
    assert logger.rows == [(4 * epoch + 3, {"epoch": epoch, "probe": epoch}) for epoch in epochs]
    assert [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Resuming")] == [
        f"Evaluation at epoch {e}, step {4 * e + 4}: probe={e}" for e in epochs
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_monitors_see_it_in_any_order_and_only_when_it_ran(order):
    def work(rank):
        calls = []

        def score(module):
            calls.append(module.current_epoch)
            return {"acc": torch.tensor({2: 0.5, 4: 0.9}.get(module.current_epoch, 0.25)), "other": np.float32(1)}

        best = BestCheckpoint("ckpts", monitor="probe/acc", mode="max", save_top_k=-1)
        callbacks = [
            best,
            EarlyStopper(monitor="probe/acc", mode="max", patience=2),
            evaluation(score, after_epochs=3, every_n_epochs=2),
        ]
        made = fit(*callbacks[::order], model=Model([0] * 20))
        return calls, made.global_step, count_in(best.best_model_path), made.callback_metrics["probe/acc"].item()

    assert on_ranks(work) == [([2, 4, 6, 8], 36, 20, 0.25), ([], 36, 20, 0.25)]
    assert [each.epoch for each in list_checkpoints("ckpts")] == [2, 4, 6, 8]


def test_a_stock_monitor_sees_it():
    assert fit(EarlyStopping("probe", patience=1), evaluation(), max_epochs=9).global_step == 8


def test_modes_gradients_and_random_state():
    model, seen = Model(), []
    model.part[0].eval()

    def look(module):
        seen.append((any(each.training for each in module.modules()), torch.is_grad_enabled()))
        return torch.rand(()) + np.random.rand() + random.random()

    def draws(*callbacks):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        fit(*callbacks, model=model, max_epochs=1)
        return torch.rand(()), np.random.rand(), random.random()

    assert draws(evaluation(look)) == draws()
    assert seen == [(False, False)]
    assert [each.training for each in model.modules()] == [True, True, False]


def test_the_modules_metrics_do_not_sync_on_rank_0_alone():
    def score(module):
        module.mean.update(3.0)
        return module.mean.compute()

    def work(rank):
        model = Model()
        model.mean = MeanMetric()
        return fit(evaluation(score), model=model, max_epochs=1).callback_metrics["probe"].item()

    assert on_ranks(work) == [3, 3]


def test_on_all_ranks_it_is_their_mean():
    def work(rank):
        return fit(evaluation(lambda module: rank, rank_zero_only=False), max_epochs=1).callback_metrics["probe"].item()

    assert on_ranks(work) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("fn", "error"), [(lambda module: 1 / 0, ZeroDivisionError), (lambda module: "good", TypeError)]
)
def test_an_error_on_rank_0_stops_all_ranks(fn, error):
    assert [type(each.error) for each in launch(lambda rank: fit(evaluation(fn), max_epochs=2))] == [error] * 2


def test_a_request_on_one_rank_is_evaluated_and_judged_at_once():
    def work(rank):
        probe, best = (
            evaluation(lambda module: module.count, every_n_epochs=0),
            BestCheckpoint("ckpts", monitor="probe", mode="max"),
        )
        fit(probe, best, at("on_train_batch_end", lambda trainer: probe.request(), 5, rank=1), max_epochs=3)
        return count_in(best.best_model_path), best.best_model_score.item()

    assert on_ranks(work) == [(6, 6)] * 2


def test_a_misspelt_key_fails_after_the_first_evaluation():
    with pytest.raises(ValueError, match="Did you mean 'probe/acc'"):
        fit(
            evaluation(lambda module: {"acc": 1}, after_epochs=2),
            EarlyStopper(monitor="probe/ac", mode="max"),
            max_epochs=3,
        )
