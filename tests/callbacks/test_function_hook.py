import copy

import pytest

from lightning_ckpt_hooks import FunctionHook, IntervalCheckpoint, LogReducer
from tests.kit import ListLogger, Model, at, batches, fit
from tests.ranks import on_ranks


def test_positions_count_optimizer_steps_on_every_rank_across_a_resume():
    def work(rank):
        calls = {"before_run": [], "before_iter": [], "after_iter": [], "after_run": []}
        for steps in 4, 7:
            hooks = [
                FunctionHook(
                    lambda t, m, seen=seen: seen.append(int(m.count.round())),
                    position=place,
                    every=3 if "iter" in place else 1,
                )
                for place, seen in calls.items()
            ]
            fit(*hooks, IntervalCheckpoint("ckpts"), max_steps=steps, accumulate_grad_batches=2, ckpt_path="last")
        return calls

    assert on_ranks(work) == 2 * [
        {"before_run": [0, 4], "before_iter": [0, 3, 6], "after_iter": [3, 6], "after_run": [4, 7]}
    ]


@pytest.mark.parametrize("others", [[], [LogReducer], [LogReducer, IntervalCheckpoint]])
def test_after_iter_sees_the_reduced_values_of_its_step(others):
    class Logs(Model):
        def training_step(self, batch, batch_idx):
            self.log("value", float(batch_idx + self.global_rank))
            return -self.count

    def work(rank):
        seen = []
        hook = FunctionHook(
            lambda t, _: seen.append(t.callback_metrics["value"].item()), position="after_iter", every=3
        )
        fit(
            hook,
            *(kind() for kind in others),
            model=Logs(),
            train=6,
            max_epochs=1,
            logger=ListLogger(),
            log_every_n_steps=3,
        )
        return seen

    assert on_ranks(work) == ([[2.5, 5.5]] * 2 if others else [[2, 5], [3, 6]])


@pytest.mark.parametrize(
    "options", [{"position": "during"}, {"every": 0}, {"position": "after_run", "every": 2}, {"fn": "print"}]
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
        FunctionHook(**{"fn": print, "position": "after_iter", **options})


@pytest.mark.parametrize("others", [[], [IntervalCheckpoint]])
def test_after_iter_follows_all_hooks_of_its_batch_and_may_log(others):
    calls, logger = [], ListLogger()

    class Notes(Model):
        def on_train_batch_end(self, *args):
            calls.append("module")

    def note(trainer, module):
        calls.append("fn")
        module.log("noted", float(trainer.global_step))

    hook = FunctionHook(note, position="after_iter")
    made = fit(hook, *(kind() for kind in others), model=Notes(), max_steps=2, logger=logger, log_every_n_steps=1)
    assert (calls, made.logged_metrics["noted"]) == (["module", "fn"] * 2, 2)


def test_after_iter_may_run_a_test():
    results = []

    def evaluate(trainer, module):
        state = copy.copy(trainer.state)
        results.extend(trainer.test(module, batches(1), verbose=False))
        trainer.state = state

    made = fit(FunctionHook(evaluate, position="after_iter", every=3), IntervalCheckpoint("ckpts"), max_epochs=1)
    assert (made.global_step, results) == (4, [{"count": 3}])


def test_after_iter_that_is_added_too_late_is_an_error():
    late = at("on_fit_start", lambda trainer: trainer.callbacks.append(FunctionHook(print, position="after_iter")))
    with pytest.raises(RuntimeError, match="setup` has not run"):
        fit(late, max_epochs=1)
