"""The best file scores what its label says."""

import lightning.pytorch as L
import pytest
import torch

from lightning_ckpt_hooks import BestCheckpoint, IntervalCheckpoint, SubmoduleSaver, latest_checkpoint, list_checkpoints
from lightning_ckpt_hooks.staging.copies import Copies
from tests.kit import LIGHTNING, Crash, Model, at, batches, count_in, crash_after, fit, load, our_warnings, trainer
from tests.ranks import on_ranks
from tests.saving.test_delegation import OwnFormat


class Scored(Model):
    """Its score is its own weight, which `part` holds too."""

    def on_before_zero_grad(self, optimizer):
        self.part[0].bias.data.fill_(self.global_step + 1)

    def validation_step(self, batch, batch_idx):
        self.log("score", self.count.item(), batch_size=1)


def shift(by):
    def action(trainer):
        trainer.lightning_module.count.data += by
        trainer.lightning_module.part[0].bias.data += by

    return action


def savers(**options):
    return (
        BestCheckpoint("ckpts", monitor="score", mode="max", save_top_k=-1, **options),
        SubmoduleSaver("ckpts", submodule="part", monitor="score", mode="max"),
        IntervalCheckpoint("ckpts", **options),
    )


def files():
    return [(each.score, count_in(each), each.resumable) for each in list_checkpoints("ckpts")]


SWAPPED = [(104, 104, False), (None, 4, True), (108, 108, False), (None, 8, True)]


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize(
    ("swap_in", "swap_out"),
    [
        ("on_validation_start", "on_validation_end"),
        ("on_validation_epoch_start", "on_validation_epoch_end"),
        ("on_validation_batch_start", "on_validation_batch_end"),
        ("on_validation_start", "on_train_epoch_end"),
    ],
)
def test_weights_that_a_callback_swaps_in_are_the_best_files_alone(swap_in, swap_out, background):
    swaps = at(swap_in, shift(100)), at(swap_out, shift(-100))
    with our_warnings() as messages:
        fit(*swaps, *savers(background=background), model=Scored(), val=2, max_epochs=2)
    assert (files(), messages) == (SWAPPED, [])
    assert [load(f"ckpts/part-{name}.pt")["0.bias"][0] for name in ("best", "epoch=1", "final")] == [108, 8, 8]
    assert count_in(latest_checkpoint("ckpts")) == 8


def test_a_schedule_free_optimizer_on_two_ranks_with_lightnings_defaults():
    class Switches(Scored):
        def on_validation_model_eval(self):
            shift(100)(self.trainer)

        def on_validation_model_train(self):
            shift(-100)(self.trainer)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["ranks"] = self.all_gather(self.global_rank).tolist()

    defaults = {"logger": True, "enable_progress_bar": True}
    on_ranks(lambda rank: fit(*savers(), model=Switches(), val=2, max_epochs=2, **defaults) and None)
    assert files() == SWAPPED


def test_weights_that_are_swapped_in_before_the_validation_and_out_after_it():
    swaps = [at("on_train_batch_end", shift(100), step) for step in (4, 8)]
    fit(*swaps, at("on_validation_end", shift(-100)), *savers(), model=Scored(), val=2, max_epochs=2)
    assert files() == SWAPPED


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_validation_epoch_end"])
def test_weights_that_a_hook_changes_before_the_score_is_known_are_kept_in_each_launch(hook):
    with our_warnings() as messages:
        for epochs in 1, 3:
            fit(at(hook, shift(100)), *savers(), model=Scored(), val=1, max_epochs=epochs, ckpt_path="last")
    best, interval = files()[::2], files()[1::2]
    assert best == [(score, score, False) for score in (4, 108, 212)]
    assert ["the weights of the validation's first batch. " in each for each in messages] == [True] * 2
    assert interval == [(None, count, True) for count in (104, 208, 312)]
    assert load("ckpts/part-best.pt")["0.bias"][0] == 12


def test_a_first_validation_that_does_not_win_shows_such_a_hook_too():
    class Dips(Scored):
        def validation_step(self, batch, batch_idx):
            self.log("score", [1.0, 0.0, 2.0][self.current_epoch], batch_size=1)

    for epochs in 1, 3:
        best = BestCheckpoint("ckpts", monitor="score", mode="max")
        hook = at("on_validation_epoch_end", shift(100))
        fit(hook, best, savers()[2], model=Dips(), val=1, max_epochs=epochs, ckpt_path="last")
    assert count_in(best.best_model_path) == 212


@pytest.mark.parametrize(("place", "warns"), [(0, True), (1, False)])
def test_a_resume_from_a_file_that_has_other_weights_than_training_had_says_so(place, warns):
    def run(**options):
        fit(at("on_train_epoch_end", shift(100)), *savers(), model=Scored(), val=1, **options)

    run(max_epochs=1)
    with our_warnings() as messages:
        run(max_epochs=2, ckpt_path=list_checkpoints("ckpts")[place].path)
    assert ["the file holds the weights that were scored" in each for each in messages] == [True] * warns


def test_a_change_that_is_seen_too_late_is_named_once_and_kept_from_then_on():
    hooks = [at("on_validation_epoch_end", shift(100), step) for step in (8, 12)]
    with our_warnings() as messages:
        fit(*hooks, *savers(), model=Scored(), val=2, max_epochs=3)
    assert ["apart from that of step 8" in each for each in messages] == [True]
    assert files()[4:] == [(112, 112, False), (None, 212, True)]


def test_a_plugin_that_cannot_have_them_is_named():
    swaps = at("on_validation_start", shift(100)), at("on_validation_end", shift(-100))
    with our_warnings() as messages:
        fit(*swaps, savers()[0], model=Scored(), val=1, max_epochs=2, plugins=[OwnFormat()])
    assert ["the best ones hold the training weights" in each for each in messages] == [True]


def test_where_others_write_no_rank_takes_a_state_dict_alone():
    class Counts(Scored):
        calls = 0

        def state_dict(self, *args, **kwargs):
            self.calls += 1
            return super().state_dict(*args, **kwargs)

    def work(rank):
        swaps = at("on_validation_start", shift(100)), at("on_train_epoch_end", shift(-100))
        return fit(
            *swaps, savers()[0], model=Counts(), val=1, max_epochs=2, plugins=[OwnFormat()]
        ).lightning_module.calls

    assert on_ranks(work) == [2, 2]


@pytest.mark.parametrize("source", ["checkpoint", "module"])
def test_what_on_save_checkpoint_does_holds_in_every_file(source):
    class Trims(Scored):
        def on_train_epoch_end(self):
            self.count.data += 0.5

        def on_save_checkpoint(self, checkpoint):
            weights = checkpoint["state_dict"] if source == "checkpoint" else self.state_dict()
            checkpoint["state_dict"] = {"count": weights["count"], "half": checkpoint["state_dict"]["count"].half()}

    fit(*savers(), model=Trims(), val=1, max_epochs=1)
    saved = [load(each)["state_dict"] for each in list_checkpoints("ckpts")]
    assert saved == [{"count": 4, "half": 4}, {"count": 4.5, "half": 4.5}]


def test_a_score_of_training_steps_keeps_the_training_weights():
    class Both(Scored):
        def training_step(self, batch, batch_idx):
            self.log("rising", float(self.global_step))
            return -self.count

    by_step = BestCheckpoint("steps", monitor="rising", mode="max", every_n_train_steps=4)
    swaps = at("on_validation_start", shift(100)), at("on_validation_end", shift(-100))
    fit(*swaps, by_step, *savers(), model=Both(), val=1, max_epochs=2)
    assert (count_in(by_step.best_model_path), files()) == (8, SWAPPED)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_end", "on_validation_epoch_end"])
def test_a_hook_that_changes_nothing_costs_no_second_copy(monkeypatch, hook):
    copies, start = [], Copies.start

    def counted(own, **options):
        copies.extend(source.nbytes for _, source in own._pairs if source.nbytes > 10_000)
        start(own, **options)

    monkeypatch.setattr(Copies, "start", counted)
    model, idle = Scored(ballast=100_000), L.callbacks.LambdaCallback(**{hook: lambda *_: None})
    fit(idle, *savers(), model=model, val=1, max_epochs=2)
    assert copies == [400_000] * 2
    assert files() == [(4, 4, True), (None, 4, True), (8, 8, True), (None, 8, True)]
    assert torch.equal(load("ckpts/last.ckpt")["state_dict"]["ballast"], model.ballast)


class Counter(torch.nn.Module):
    """Its count is in a buffer of this type, or without one, inside its extra state."""

    def __init__(self, dtype):
        super().__init__()
        self.extra = {"seen": torch.zeros(3)}
        self.register_buffer("seen", torch.zeros(3, dtype=dtype) if dtype else None)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def mark(self, place):
        (self.extra["seen"] if self.seen is None else self.seen)[place] = 1


def marks_in(file):
    weights = load(file)["state_dict"]
    return weights.get("counter.seen", weights["counter._extra_state"]["seen"]).to(torch.cfloat).real.tolist()


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.cfloat, torch.float8_e4m3fn, None])
def test_whatever_a_hook_changes_after_the_score_is_in_the_interval_file_alone(dtype):
    model = Scored()
    model.counter = Counter(dtype)
    mark = at("on_train_epoch_end", lambda trainer: model.counter.mark(trainer.current_epoch))
    fit(mark, *savers(), model=model, val=1, max_epochs=2)
    assert list(map(marks_in, list_checkpoints("ckpts"))) == [[0, 0, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0]]


EXTRA_STATES = {
    "a number": (lambda: 0.0, lambda old: old + 1),
    "another tensor": (lambda: torch.zeros(()), lambda old: old + 1),
    "the same tensor": (lambda: torch.zeros(()), lambda old: old.add_(1)),
}


@pytest.mark.parametrize("case", EXTRA_STATES)
def test_extra_state_is_the_best_files_as_it_was_scored(case):
    (make, change), model = EXTRA_STATES[case], Scored()
    model.counter = Counter(None)
    extra = model.counter.extra = {"value": make()}
    hook = at("on_train_epoch_end", lambda _: extra.update(value=change(extra["value"])))
    with our_warnings() as messages:
        fit(hook, *savers(), model=model, val=1, max_epochs=2)
    saved = [load(each)["state_dict"]["counter._extra_state"]["value"] for each in list_checkpoints("ckpts")]
    assert (saved, messages) == ([0, 1, 1, 2], [])


@pytest.mark.skipif(LIGHTNING < (2, 6), reason="it has no WeightAveraging")
@pytest.mark.parametrize("change", [0, 100])
@pytest.mark.parametrize("order", [1, -1])
def test_an_average_is_saved_with_the_extra_state_that_it_was_validated_with(change, order):
    model = Scored()
    model.part.append(Counter(None))
    extra = model.part[1].extra = {"step": 0}
    hooks = (
        at("on_train_batch_end", lambda trainer: extra.update(step=trainer.global_step)),
        at("on_train_epoch_end", lambda _: extra.update(step=extra["step"] + change)),
    )
    with our_warnings() as messages:
        fit(*[L.callbacks.WeightAveraging(), *savers()][::order], *hooks, model=model, val=1, max_epochs=1)
    assert messages == []
    saved = [load(each)["state_dict"] for each in list_checkpoints("ckpts")]
    assert [(each["count"], each["part.1._extra_state"]["step"]) for each in saved] == [(2.5, 4), (2.5, 4 + change)]
    assert load("ckpts/part-best.pt")["1._extra_state"] == {"step": 4}


def test_a_buffer_that_a_hook_removes_after_the_score_is_in_the_best_file():
    model = Scored()
    fit(at("on_train_epoch_end", lambda _: delattr(model, "ballast")), *savers(), model=model, val=1, max_epochs=1)
    assert ["ballast" in load(each)["state_dict"] for each in list_checkpoints("ckpts")] == [True, False]


def test_a_mask_that_is_swapped_in_for_the_validation_is_the_best_files():
    model = Scored()
    model.counter = Counter(torch.bool)
    mark = at("on_validation_start", lambda _: model.counter.mark(2))
    clear = at("on_validation_epoch_end", lambda _: model.counter.seen.zero_())
    fit(mark, clear, *savers(), model=model, val=1, max_epochs=1)
    assert list(map(marks_in, list_checkpoints("ckpts"))) == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("take", [lambda each: each, lambda each: each.detach().clone(), lambda each: each.data.half()])
def test_a_hook_that_takes_the_parameters_from_the_module(take):
    class Trims(Scored):
        def on_train_epoch_end(self):
            self.count.data += 0.5

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {key: take(each) for key, each in self.named_parameters() if each.requires_grad}

    fit(*savers(), model=Trims(), val=1, max_epochs=1)
    assert files() == [(4, 4, False), (None, 4.5, True)]


def test_a_module_that_trades_weights_with_its_own_average():
    class Trades(Scored):
        def __init__(self):
            super().__init__()
            self.average = torch.nn.Parameter(torch.zeros(()), requires_grad=False)

        def on_train_batch_end(self, *args):
            self.average.data = self.count.data + 100

        def on_validation_start(self):
            self.count.data, self.average.data = self.average.data, self.count.data

        on_validation_end = on_validation_start

    best, *others = savers()
    fit(best, *others, model=Trades(), val=1, max_epochs=2)
    assert files() == SWAPPED
    assert trainer().validate(Trades(), batches(1), ckpt_path=best.best_model_path, verbose=False) == [{"score": 108}]


def test_last_passes_over_a_stock_file_with_swapped_weights():
    class Swaps(Scored):
        def on_validation_start(self):
            self.count.data += 100

        def on_validation_end(self):
            self.count.data -= 100

    def run(*callbacks):
        stock = L.callbacks.ModelCheckpoint("stock", save_last=True, save_on_train_epoch_end=False)
        options = {"val": 1, "val_check_interval": 2, "max_epochs": 2, "ckpt_path": "last"}
        return fit(stock, IntervalCheckpoint("ckpts"), *callbacks, model=Swaps(), **options).lightning_module.count

    with pytest.raises(Crash):
        run(crash_after(7))
    assert run() == 8


def test_weights_that_are_swapped_back_only_after_the_save_are_named():
    swaps = at("on_validation_start", shift(100)), at("on_train_batch_start", shift(-100), 4)
    with our_warnings() as messages:
        fit(*swaps, IntervalCheckpoint("ckpts"), model=Scored(), val=1, max_epochs=2)
    assert ["step 4 holds weights that a hook has swapped in" in each for each in messages] == [True]
