import warnings
from itertools import pairwise

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torchmetrics import SumMetric

from lightning_ckpt_hooks import IntervalCheckpoint, LogReducer
from tests.kit import ListLogger, Model, at, batches, counted_collectives, fit, trainer
from tests.ranks import on_ranks


def logs_in(hook, log, base=Model):
    """A model that calls `log(module)` in one hook."""

    def step(self, batch, batch_idx):
        log(self)
        return -self.count

    return type(
        "Logs", (base,), {hook: step if hook in ("training_step", "validation_step") else lambda self, *a: log(self)}
    )()


def different_keys(**options):
    def log(module):
        for name, value in [{"a": 1.0, "b": 100.0}, {"b": 100.0, "a": 2.0, "only": 7.0}][module.global_rank].items():
            module.log(name, value, **options)

    return log


EXPECTED = pytest.approx({"a": 1.6, "b": 100, "only": 7})


def without_epoch(row):
    return {key: float(value) for key, value in row.items() if key != "epoch"}


@pytest.mark.parametrize(
    ("hook", "options"),
    [
        ("training_step", {}),
        ("training_step", {"on_step": False, "on_epoch": True}),
        ("on_train_batch_start", {}),
        ("on_train_batch_end", {}),
        ("on_before_optimizer_step", {}),
        ("validation_step", {}),
        ("validation_step", {"on_step": True, "on_epoch": False}),
        ("on_validation_batch_end", {}),
        *[(hook, {"sized": True}) for hook in ("on_train_start", "on_train_epoch_start", "on_train_epoch_end")],
        *[(hook, {"sized": True}) for hook in ("on_validation_start", "on_validation_epoch_end")],
    ],
)
def test_values_pair_by_name_from_any_hook(hook, options):
    def work(rank):
        logger, data = ListLogger(), batches(2, 2 + rank)
        model = logs_in(hook, different_keys(**{"batch_size": 2 + rank} if "sized" in options else options))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*sync_dist=True.*")
            made = fit(
                LogReducer(), model=model, train=data, val=data, max_epochs=2, logger=logger, log_every_n_steps=1
            )
        return [without_epoch(row) for _, row in logger.rows], without_epoch(made.callback_metrics)

    for rows, final in on_ranks(work):
        assert rows
        assert all(row == EXPECTED for row in rows)
        assert final == ({} if options.get("on_step") else EXPECTED)


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_stages_with_several_loaders_of_uneven_length(stage):
    class Evaluates(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("x", 10.0 * dataloader_idx + self.global_rank, on_step=True, on_epoch=True)

        test_step = validation_step

    def work(rank):
        logger = ListLogger()
        loaders = [batches(1 + 2 * rank), batches(3 - 2 * rank)]
        results = getattr(trainer(LogReducer(), logger=logger), stage)(Evaluates(), loaders, verbose=False)
        return results, logger.series("x_step/dataloader_idx_1")

    (first, steps), (second, _) = on_ranks(work)
    assert first == second == [{"x_epoch/dataloader_idx_0": 0.75}, {"x_epoch/dataloader_idx_1": 10.25}]
    assert steps == [10.5, 10, 10]


def test_a_loader_that_is_empty_on_one_rank_does_not_hang():
    class Unsized:
        def __init__(self, count):
            self.count = count

        def __iter__(self):
            return iter([torch.zeros(1)] * self.count)

    def work(rank):
        loaders = [Unsized(1), Unsized(rank), Unsized(1)]
        made = fit(LogReducer(), IntervalCheckpoint("ckpts"), model=Model([rank]), val=loaders, max_epochs=1)
        return without_epoch(made.callback_metrics)

    assert on_ranks(work) == [{f"score/dataloader_idx_{i}": v for i, v in enumerate([0.5, 1, 0.5])}] * 2


def test_each_reduction_keeps_its_meaning_and_nothing_is_reduced_twice():
    class Mixed(Model):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def training_step(self, batch, batch_idx):
            value = 1.0 + self.global_rank + 10 * batch_idx
            for op in "sum", "min", "max":
                self.log(op, value, reduce_fx=op, on_epoch=True)
            self.log("synced", value, reduce_fx="sum", sync_dist=True, on_epoch=True)
            self.total.update(value)
            self.log("object", self.total, on_step=False, on_epoch=True)
            return -self.count

    def work(rank):
        logger = ListLogger()
        fit(LogReducer(), model=Mixed(), train=2, max_epochs=1, logger=logger, log_every_n_steps=1)
        return [without_epoch(row) for _, row in logger.rows]

    assert on_ranks(work) == 2 * [
        [
            {"sum_step": 3, "min_step": 1, "max_step": 2, "synced_step": 3},
            {"sum_step": 23, "min_step": 11, "max_step": 12, "synced_step": 23},
            {"sum_epoch": 26, "min_epoch": 1, "max_epoch": 12, "synced_epoch": 26, "object": 26},
        ]
    ]


def test_a_key_that_appears_later_or_on_one_rank_at_a_time():
    def log(module):
        if module.global_step >= 2 and module.global_step % 2 == module.global_rank:
            module.log("turns", float(module.global_step))

    def work(rank):
        logger = ListLogger()
        fit(
            LogReducer(),
            model=logs_in("training_step", log),
            train=6,
            max_epochs=1,
            logger=logger if rank == 0 else False,
            log_every_n_steps=1,
        )
        return logger.series("turns")

    assert on_ranks(work)[0] == [2, 3, 4, 5]


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_schedulers_and_stock_monitors_see_the_global_value(interval):
    """Each rank's own value moves, and their mean is flat."""

    class Flat(Model):
        def training_step(self, batch, batch_idx):
            self.log("step_value", self.own())
            return -self.count

        def on_train_epoch_end(self):
            self.log("epoch_value", self.own())

        def own(self):
            return 5.0 + self.global_step * (2 * self.global_rank - 1)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": f"{interval}_value", "interval": interval}]

    def work(rank):
        saver = ModelCheckpoint("stock", monitor="step_value", every_n_train_steps=3)
        made = fit(EarlyStopping("epoch_value", patience=2), saver, LogReducer(), model=Flat(), max_epochs=9)
        return made.global_step, made.optimizers[0].param_groups[0]["lr"], saver.best_model_score.item()

    assert on_ranks(work) == [(12, 0.5 ** (11 if interval == "step" else 2), 5)] * 2


def test_a_hook_that_reads_on_one_rank_gets_global_values_at_every_step():
    def work(rank):
        read = []
        reader = at("on_train_batch_end", lambda trainer: read.append(without_epoch(trainer.callback_metrics)), rank=0)
        fit(
            reader,
            LogReducer(),
            model=logs_in("training_step", different_keys()),
            train=batches(4, 2 + rank),
            max_epochs=1,
        )
        return read

    assert on_ranks(work)[0] == [EXPECTED] * 4


@pytest.mark.parametrize("keys", [4, 320])
def test_one_collective_on_a_logging_step_and_none_on_the_others(keys):
    def log(module):
        for key in range(keys):
            module.log(f"k{key}", 1.0, reduce_fx=["mean", "sum", "min", "max"][key % 4], prog_bar=key < 2)

    def work(rank):
        with counted_collectives() as calls:
            marks = []
            mark = at("on_train_batch_start", lambda trainer: marks.append(len(calls)))
            options = {"logger": ListLogger(), "log_every_n_steps": 4, "enable_progress_bar": True}
            others = LearningRateMonitor("step"), EarlyStopping("k0"), ModelCheckpoint("stock")
            fit(LogReducer(), mark, *others, model=logs_in("training_step", log), train=10, max_epochs=1, **options)
        return [after - before for before, after in pairwise(marks[1:])]

    assert on_ranks(work) == [[0, 0, 1, 0, 0, 0, 1, 0]] * 2


def test_one_process_is_left_as_it_is():
    logger = ListLogger()
    fit(
        LogReducer(), model=logs_in("training_step", different_keys()), max_epochs=1, logger=logger, log_every_n_steps=4
    )
    assert logger.rows == [(3, {"a": 1, "b": 100, "epoch": 0})]
