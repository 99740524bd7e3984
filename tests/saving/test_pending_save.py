"""What the savers show, and what waits, while a file is being written."""

import os
import threading
from contextlib import contextmanager, suppress

import pytest
import torch.distributed as dist

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, PeriodicEvaluation, list_checkpoints
from tests.kit import Crash, Model, at, batches, count_in, crash, fit, names, trainer
from tests.ranks import on_ranks


@contextmanager
def before_each_rename_to(part, action):
    replace = os.replace

    def held(source, target):
        if part in os.path.basename(target):
            action()
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", held)
        yield


def best(**options):
    return BestCheckpoint("ckpts", monitor="score", mode="max", **options)


@pytest.mark.parametrize(("top_k", "scores"), [(1, [5, 7, 6, 0]), (2, [5, 7, 4, 0]), (2, [5, 4, 7, 4.5, 0])])
def test_neither_a_reader_of_the_score_nor_a_losing_score_waits_for_the_write(top_k, scores):
    saver, gate, seen = best(save_top_k=top_k), threading.Event(), []

    def after_the_losing_score(made):
        seen.append((saver.best_model_score.item(), [name for name in names() if "score=7" in name]))
        gate.set()

    with before_each_rename_to("score=7", lambda: gate.wait(60)):
        fit(saver, at("on_train_epoch_start", after_the_losing_score, 4 * (len(scores) - 1)), model=Model(scores))
    assert seen == [(7, [])]
    assert sorted(each.score for each in list_checkpoints("ckpts")) == sorted(scores)[-top_k:]


@pytest.mark.parametrize("step", [4, 8])
def test_all_ranks_name_the_file_that_was_being_written_when_the_run_crashed(step):
    def work(rank):
        saver = best()

        def until_the_other_rank_has_left_fit():
            dist.distributed_c10d._get_default_store().clone().wait(["left"])

        with before_each_rename_to(f"step={step}", until_the_other_rank_has_left_fit), suppress(Crash):
            fit(saver, at("on_train_batch_start", crash, step), model=Model([1, 2, 3]))
        dist.distributed_c10d._get_default_store().set("left", "")
        seen = count_in(saver.best_model_path), saver.best_model_score.item()
        dist.barrier()
        return seen

    assert on_ranks(work) == [(step, step / 4)] * 2


def test_ctrl_c_in_a_write_leaves_the_score_of_the_file_that_is_there():
    def interrupt():
        raise KeyboardInterrupt

    saver = best(background=False)
    with before_each_rename_to("step=8", interrupt), pytest.raises(SystemExit):
        fit(saver, model=Model([1, 2]))
    assert (count_in(saver.best_model_path), saver.best_model_score, saver.current_score) == (4, 1, 1)


def test_a_best_file_that_was_deleted_by_hand_is_the_best_on_no_rank():
    def work(rank):
        saver, seen = best(), []
        delete = at("on_train_batch_start", lambda _: os.remove(saver.best_model_path), 5, rank=0)
        look = at("on_train_batch_start", lambda _: seen.append(saver.best_model_score.item()), 8)
        fit(saver, delete, look, model=Model([9, 5, 1]))
        return seen

    assert on_ranks(work) == [[5], [5]]


def test_a_request_that_comes_too_late_for_one_fit_is_granted_in_the_next():
    saver, steps = IntervalCheckpoint("ckpts", every_n_epochs=0, save_final=False), []
    probe = PeriodicEvaluation(lambda module: steps.append(module.global_step) or 0, name="probe", every_n_epochs=0)
    asks = at("on_train_end", lambda _: saver.request(), 4), at("on_train_epoch_end", lambda _: probe.request(), 4)
    made, model = trainer(saver, probe, *asks, max_epochs=1), Model()
    made.fit(model, batches(4))
    made.fit_loop.max_epochs = 2
    made.fit(model, batches(4))
    assert (names(), steps) == (["epoch=1-step=5.ckpt", "last.ckpt"], [5])
