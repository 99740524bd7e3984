"""The table of seams, against the Lightning that is installed and against ones that have changed."""

import ast
import operator
import re
from functools import partial

import lightning
import lightning.pytorch as L
import pytest
from lightning.pytorch.utilities import CombinedLoader
from torch.optim import lr_scheduler

import lightning_ckpt_hooks as hooks
from lightning_ckpt_hooks.bridge.events import Event, Order
from lightning_ckpt_hooks.bridge.loops import CLASSES, SEAMS
from lightning_ckpt_hooks.run.callback import RunCallback
from tests.kit import ROOT, Model, at, batches, fit, names, our_warnings, trainer
from tests.ranks import on_ranks

BRIDGE = ROOT / "lightning_ckpt_hooks/bridge"
IN_A_RUN = [event for event, seam in SEAMS.items() if seam.methods.split(".")[0] not in CLASSES]


class Records(RunCallback):
    def __init__(self, calls):
        self.calls = calls

    def _attach(self, run):
        def note(event, *args):
            self.calls.append(event.name)
            return args[0]() if SEAMS[event].when == "around" else None

        for event in [each for each in IN_A_RUN if each is not Event.READ_VALUES]:
            run.on(event, lambda *args, event=event: note(event, *args), Order.TRACK)


def test_the_order_of_seams_and_hooks():
    calls = []

    class Notes(Model):
        def on_train_epoch_end(self):
            calls.append("module.on_train_epoch_end")

    shown = """on_fit_start on_train_start on_train_epoch_start on_train_batch_start on_train_batch_end
        on_validation_start on_validation_batch_end on_validation_epoch_end on_validation_end on_train_epoch_end
        on_train_end"""
    notes = L.callbacks.LambdaCallback(**{name: lambda *_, name=name: calls.append(name) for name in shown.split()})
    fit(Records(calls), notes, L.callbacks.EarlyStopping("score"), model=Notes([1]), train=1, num_sanity_val_steps=0)
    expected = """
        LOAD_CHECKPOINT on_fit_start RESTORED RUN_STAGE
        SET_UP_TRAIN_DATA BEFORE_TRAIN_ITERATOR TRAIN_LOADERS_RESTORED SET_UP_VAL_DATA on_train_start
        EPOCH_START SET_UP_TRAIN_DATA on_train_epoch_start START_EPOCH_LOOP
        BATCH_START on_train_batch_start STEP_BEGINS BATCH_TRAINED on_train_batch_end BATCH_HOOKS_DONE BATCH_LOGGED
        BATCH_END SIGTERM_CHECK IS_VALIDATION_DUE
        BEFORE_VALIDATION EVALUATE SET_UP_VAL_DATA BEFORE_VAL_ITERATOR RESET_EVAL_LOOP on_validation_start
        EVAL_BATCH_START RUN_EVAL_STEP SIGTERM_CHECK EVAL_STEP VALUE_LOGGED on_validation_batch_end EVAL_BATCH_END
        EVAL_LOADER_END EVAL_LOADER_END on_validation_epoch_end EVAL_HOOKS_DONE
        VALIDATION_END on_validation_end VALIDATION_DONE BATCH_DONE
        BEFORE_EPOCH_HOOKS END_EPOCH SIGTERM_CHECK on_train_epoch_end module.on_train_epoch_end BEFORE_MONITORS
        EPOCH_HOOKS_DONE EPOCH_DONE
        BEFORE_TRAIN_END on_train_end TRAIN_DONE FIT_LOOP_DONE
    """
    assert calls == expected.split()


class Scheduled(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "score"}
        return [optimizer], [{"scheduler": lr_scheduler.ExponentialLR(optimizer, 1.0), "interval": "step"}, plateau]


def test_what_lightning_has_counted_at_each_point_that_exact_resume_goes_on_from():
    seen = {}

    def note(point, made):
        loop, epochs = made.fit_loop.epoch_loop, made.fit_loop.epoch_progress.total
        counts = loop.scheduler_progress.total.completed, loop._batches_that_stepped, epochs.processed, epochs.completed
        seen[point] = counts

    class Counts(RunCallback):
        def _attach(self, run):
            for name in "BATCH_TRAINED", "BATCH_END", "BATCH_DONE", "EPOCH_HOOKS_DONE", "EPOCH_DONE":
                run.on(Event[name], partial(note, name, run.trainer))

    notes = (at(hook, partial(note, hook)) for hook in ("on_train_batch_end", "on_train_epoch_end"))
    fit(Counts(), *notes, model=Scheduled([1]), train=1)
    assert seen == {  # Scheduler steps, the loggers' step, epochs processed and epochs completed.
        "BATCH_TRAINED": (0, 0, 0, 0),
        "on_train_batch_end": (1, 0, 0, 0),
        "BATCH_END": (1, 0, 0, 0),
        "BATCH_DONE": (1, 1, 0, 0),
        "on_train_epoch_end": (1, 1, 1, 0),
        "EPOCH_HOOKS_DONE": (1, 1, 1, 0),
        "EPOCH_DONE": (2, 1, 1, 1),
    }


def test_a_resume_is_wholly_loaded_when_it_is_announced_and_has_no_iterator_yet():
    seen = []

    class Looks(RunCallback):
        def _attach(self, run):
            made = run.trainer
            run.on(
                Event.RESTORED, lambda: seen.append((made.global_step, made._checkpoint_connector._loaded_checkpoint))
            )
            run.on(Event.TRAIN_LOADERS_RESTORED, lambda: seen.append(made.fit_loop._combined_loader._iterator))

    fit(hooks.IntervalCheckpoint("ckpts"), max_epochs=1)
    fit(Looks(), max_epochs=2, ckpt_path="ckpts/last.ckpt")
    assert seen == [(4, {}), None]


def test_a_load_before_set_up_is_an_error_that_names_the_version(monkeypatch):
    fit(hooks.IntervalCheckpoint("ckpts"), max_epochs=1)
    set_up = L.trainer.call._call_setup_hook

    def load_first(made):
        made._checkpoint_connector.resume_start("ckpts/last.ckpt")
        set_up(made)

    monkeypatch.setattr(L.trainer.call, "_call_setup_hook", load_first)
    with pytest.raises(RuntimeError, match=f"{lightning.__version__}, which loads the checkpoint before it sets up"):
        fit(hooks.LogPrinter(), max_epochs=2, ckpt_path="ckpts/last.ckpt")


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end", "on_validation_end"])
def test_a_hook_that_raises_stop_iteration_does_no_harm(hook):
    def run(*ours):
        return fit(*ours, at(hook, lambda _: next(iter(())), 4), model=Model([1, 2, 3])).global_step

    assert run(hooks.IntervalCheckpoint("ckpts"), hooks.LogPrinter()) == run() == 12


def test_a_checkpoint_that_was_loaded_by_hand_does_no_harm():
    fit(hooks.IntervalCheckpoint("ckpts"), max_epochs=1)
    made, model = trainer(hooks.LogReducer()), Model()
    made.strategy.connect(model)
    made._checkpoint_connector.resume_start("ckpts/last.ckpt")
    assert made.test(model, batches(1), ckpt_path="ckpts/last.ckpt", verbose=False) == [{"count": 4}]


def test_a_reload_of_the_same_combined_loader_does_no_harm():
    class Estimates(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    for epochs in 1, 2:
        options = {"max_epochs": epochs, "reload_dataloaders_every_n_epochs": 1, "ckpt_path": "last"}
        made = fit(hooks.IntervalCheckpoint("ckpts"), model=Estimates(), train=CombinedLoader([batches(4)]), **options)
    assert made.global_step == 8


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("loop", ["fit_loop.epoch_loop.val_loop", "validate_loop"])
def test_a_hook_that_drives_the_loops_itself_does_no_harm(hook, loop):
    def validate(trainer):
        trainer.validating = True
        trainer.validate_loop._data_source.instance = batches(1)
        operator.attrgetter(loop)(trainer).run()
        trainer.training = True
        trainer._logger_connector._first_loop_iter = None if "epoch" in hook else False
        trainer.fit_loop.setup_data()

    made = fit(
        at(hook, validate), hooks.IntervalCheckpoint("ckpts", keep_last=1), hooks.LogPrinter(), model=Model([1, 2])
    )
    assert (made.global_step, names()) == (8, ["epoch=1-step=8.ckpt", "last.ckpt"])


@pytest.mark.parametrize("name", ["_load_combined_loader_states", "_can_stop_early", "on_advance_end"])
def test_a_missing_private_name_fails_at_set_up_with_the_version(monkeypatch, name):
    made = trainer(hooks.IntervalCheckpoint("ckpts"), at("on_train_start", lambda t: 1 / 0), max_epochs=1)
    monkeypatch.delattr(type(made.fit_loop), name)
    with pytest.raises(RuntimeError, match=f"Lightning {lightning.__version__}, which has no .*{name}"):
        made.fit(Model(), batches(1))


def test_every_private_name_that_the_bridge_uses_is_in_a_check():
    used, own, checked = set(), set(), set()
    for path in BRIDGE.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                (own if ast.unparse(node.value) == "self" else used).add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("require", "Seam"):
                texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
                checked.update(word for text in texts for word in re.findall(r"\w+", str(text)))
            elif isinstance(node, ast.Assign) and re.search("NAMES$|^_CONNECTOR$", ast.unparse(node.targets[0])):
                checked.update(re.findall(r"\w+", ast.unparse(node.value).replace("\\n", " ")))
    assert len(used) > 30
    assert used - checked == {
        "_signals",
        "_spawn_results",
        "_see_others",
        "_prepare",
        "_exit_status",
    }  # Those of our own callbacks.


def test_private_names_of_lightning_are_used_in_the_bridge_alone():
    owners = "trainer|fit_loop|epoch_loop|val_loop|strategy|pl_module|lightning_module|connector"
    package = BRIDGE.parent
    others = [path for path in package.rglob("*.py") if BRIDGE not in path.parents]
    assert [path.name for path in others if re.search(rf"(\b|_)({owners})\._[a-z]", path.read_text())] == []


def test_a_newer_minor_version_gives_one_warning(monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.7.0rc1")
    with our_warnings() as messages:
        made = fit(hooks.IntervalCheckpoint("ckpts"), hooks.LogReducer(), max_epochs=1)
        made.test(Model(), batches(1), verbose=False)
    assert ["has not been tested with Lightning 2.7.0rc1" in each for each in messages] == [True]


def wrapped_by(*callbacks):
    """The methods of a Trainer's objects that are wrapped in mid-run."""
    found = set()

    def look(made):
        loop = made.fit_loop.epoch_loop
        connectors = [each for name, each in vars(made).items() if name.endswith("_connector")]
        results = [each for loop in (loop, loop.val_loop) for each in (loop._results, *loop._results.values())]
        for owner in made, made.fit_loop, loop, loop.batch_progress, loop.val_loop, *connectors, *results:
            if "__reduce_ex__" in vars(owner):  # That keeps the wrappers out of a pickle.
                found.update(vars(owner)["__reduce_ex__"]._originals)

    fit(*callbacks, at("on_train_epoch_end", look), model=Model([1]))
    return found - {"__reduce_ex__"}


def test_a_callback_wraps_only_what_it_needs():
    assert wrapped_by(hooks.FunctionHook(lambda *_: None, position="before_iter"), hooks.LogReducer()) == set()
    assert wrapped_by(hooks.SamplerEpochSetter()) == {"_load_combined_loader_states", "reset"}
    assert wrapped_by(hooks.IntervalCheckpoint("a", signals=()), hooks.ExactResume(enabled=False)) == {
        *("_run_stage", "on_advance_end", "run", "on_epoch_end", "on_run_end"),
        *("_restore_modules_and_callbacks", "advance", "on_advance_start"),
        *("_evaluation_step", "on_batch_end", "epoch_end_reached"),  # For `ckpt-hooks stop` in a validation.
    }
    assert "log" in wrapped_by(hooks.LogPrinter())


def test_only_the_reducer_on_several_ranks_takes_the_shortcut_around_to():
    def work(rank):
        monitor = hooks.EarlyStopper(monitor="score", mode="max")
        return "to" in wrapped_by(monitor, hooks.LogPrinter()), "to" in wrapped_by(hooks.LogReducer())

    assert on_ranks(work) == [(False, True)] * 2


def test_fewer_than_forty_methods_of_lightning_are_wrapped():
    methods = {method for seam in SEAMS.values() for method in seam.methods.split()}
    assert len({*methods, "_ChildProcessObserver._terminate_all"}) < 40


def test_the_manual_names_each_wrapped_method_with_its_events():
    events = {}
    for event, seam in SEAMS.items():
        for method in seam.methods.split():
            events.setdefault(method, set()).add(event.name)
    rows = re.findall(r"^\| `([\w.]+)` \|(.*)", (ROOT / "docs/seams.md").read_text().partition("## Others")[0], re.M)
    assert {method: set(re.findall(r"`([A-Z_]+)`", rest)) for method, rest in rows if "." in method} == events
