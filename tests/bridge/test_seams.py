"""The table of seams, against the Lightning that is installed and against ones that have changed."""

import ast
import inspect
import operator
import re
import textwrap
from functools import partial

import lightning
import lightning.pytorch as L
import pytest
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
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

        for event in [each for each in IN_A_RUN if each not in (Event.READ_VALUES, Event.RESET_VALUES)]:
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
        LOAD_CHECKPOINT on_fit_start RESTORED RUN_FIT_LOOP
        SET_UP_TRAIN_DATA BEFORE_TRAIN_ITERATOR TRAIN_LOADERS_RESTORED RESET_FIT_LOOP SET_UP_VAL_DATA on_train_start
        EPOCH_START SET_UP_TRAIN_DATA on_train_epoch_start RESET_EPOCH_LOOP START_EPOCH_LOOP
        BATCH_START on_train_batch_start STEP_BEGINS BATCH_TRAINED UPDATE_SCHEDULERS UPDATE_SCHEDULERS
        on_train_batch_end BATCH_HOOKS_DONE BATCH_LOGGED
        BATCH_END SIGTERM_CHECK IS_VALIDATION_DUE
        BEFORE_VALIDATION EVALUATE SET_UP_VAL_DATA BEFORE_VAL_ITERATOR RESET_EVAL_LOOP on_validation_start
        EVAL_BATCH_START RUN_EVAL_STEP SIGTERM_CHECK EVAL_STEP BATCH_SIZE_GIVEN VALUE_LOGGED
        on_validation_batch_end EVAL_BATCH_END
        EVAL_LOADER_END EVAL_LOADERS_DONE on_validation_epoch_end EVAL_HOOKS_DONE
        VALIDATION_END on_validation_end VALIDATION_DONE UPDATE_SCHEDULERS BATCH_DONE
        BEFORE_EPOCH_HOOKS END_EPOCH SIGTERM_CHECK on_train_epoch_end module.on_train_epoch_end BEFORE_MONITORS
        EPOCH_HOOKS_DONE BEFORE_EPOCH_UPDATES UPDATE_SCHEDULERS EPOCH_DONE
        BEFORE_TRAIN_END on_train_end TRAIN_DONE FIT_LOOP_DONE
    """
    assert calls == expected.split()


def is_text(statement):
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def move(monkeypatch, owner, method, statement, *, before=None):
    """Move one statement of a method of Lightning's to before another, or to the end."""
    original = inspect.unwrap(getattr(owner, method))
    source = textwrap.dedent(inspect.getsource(original))
    tree = ast.parse(source.replace("self.__setup", "self._Trainer__setup"))  # As it is mangled in its class.
    body = tree.body[0].body

    def index(words):
        return next(n for n, each in enumerate(body) if words in ast.unparse(each) and not is_text(each))

    moved = body.pop(index(statement))
    body.insert(index(before) if before else len(body), moved)
    scope = {}
    exec(compile(tree, "changed", "exec"), original.__globals__, scope)
    monkeypatch.setattr(owner, method, scope[method])


def resumed_job():
    for epochs in 2, 4:
        model = Model([1, 2, 3, 4])
        optimizer = model.configure_optimizers()
        model.configure_optimizers = lambda optimizer=optimizer: schedulers_for(optimizer)
        savers = (
            hooks.IntervalCheckpoint("ckpts", keep_last=1),
            hooks.BestCheckpoint("ckpts", monitor="score", mode="max"),
        )
        fit(*savers, hooks.ExactResume(), model=model, max_epochs=epochs, ckpt_path="last")


def schedulers_for(optimizer):
    plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "score"}
    return [optimizer], [{"scheduler": lr_scheduler.ExponentialLR(optimizer, 1.0), "interval": "step"}, plateau]


@pytest.mark.parametrize(
    ("owner", "method", "statement", "before"),
    [
        (L.Trainer, "_run", "register_signal_handlers", "_restore_modules_and_callbacks"),
        (L.Trainer, "_run", "register_signal_handlers", "restore_training_state"),
        (L.Trainer, "_run", "register_signal_handlers", "self._teardown()"),
        (_FitLoop, "setup_data", "_load_combined_loader_states", "sized_len"),
        (_FitLoop, "on_advance_end", "increment_processed", "increment_completed"),
        (_FitLoop, "on_advance_end", "increment_completed", "monitoring_callbacks=False"),
        (_FitLoop, "on_advance_end", "_logger_connector.on_epoch_end", "monitoring_callbacks=False"),
        (_FitLoop, "on_advance_end", "update_lr_schedulers", "monitoring_callbacks=False"),
        (_FitLoop, "on_advance_end", "update_lr_schedulers", "monitoring_callbacks=True"),
        (_FitLoop, "on_advance_end", "stepped -= 1", "monitoring_callbacks=False"),
        (L.Trainer, "_run", "_restore_modules_and_callbacks", "_call_setup_hook"),
        (_EvaluationLoop, "on_run_end", "_on_evaluation_end", "_on_evaluation_epoch_end"),
        (_TrainingEpochLoop, "advance", "update_lr_schedulers('step'", None),
        (_TrainingEpochLoop, "run", "self.reset()", "while not self.done"),
        (_ResultCollection, "log", "self._extract_batch_size", None),
    ],
)
def test_a_moved_statement_is_an_error_that_names_the_version(monkeypatch, owner, method, statement, before):
    move(monkeypatch, owner, method, statement, before=before)
    with pytest.raises(RuntimeError, match=f"does not work with Lightning {lightning.__version__}"):
        resumed_job()


def test_a_load_before_set_up_is_an_error_without_a_saver_too(monkeypatch):
    fit(hooks.IntervalCheckpoint("ckpts"), max_epochs=1)
    move(monkeypatch, L.Trainer, "_run", "_restore_modules_and_callbacks", before="_call_setup_hook")
    with pytest.raises(RuntimeError, match="loads the checkpoint before it sets up the callbacks"):
        fit(hooks.LogPrinter(), max_epochs=2, ckpt_path="ckpts/last.ckpt")


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end", "on_validation_end"])
def test_a_hook_that_raises_stop_iteration_breaks_no_assertion(hook):
    def run(*ours):
        return fit(*ours, at(hook, lambda _: next(iter(())), 4), model=Model([1, 2, 3])).global_step

    assert run(hooks.IntervalCheckpoint("ckpts"), hooks.LogPrinter()) == run() == 12


def test_a_checkpoint_that_was_loaded_by_hand_breaks_no_assertion():
    fit(hooks.IntervalCheckpoint("ckpts"), max_epochs=1)
    made, model = trainer(hooks.LogReducer()), Model()
    made.strategy.connect(model)
    made._checkpoint_connector.resume_start("ckpts/last.ckpt")
    assert made.test(model, batches(1), ckpt_path="ckpts/last.ckpt", verbose=False) == [{"count": 4}]


def test_a_reload_of_the_same_combined_loader_breaks_no_assertion():
    class Estimates(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    for epochs in 1, 2:
        options = {"max_epochs": epochs, "reload_dataloaders_every_n_epochs": 1, "ckpt_path": "last"}
        made = fit(hooks.IntervalCheckpoint("ckpts"), model=Estimates(), train=CombinedLoader([batches(4)]), **options)
    assert made.global_step == 8


def test_the_job_of_those_cases_runs_on_an_unchanged_lightning():
    resumed_job()
    assert names() == ["best-epoch=3-step=16-score=4.0000.ckpt", "epoch=3-step=16.ckpt", "last.ckpt"]


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("loop", ["fit_loop.epoch_loop.val_loop", "validate_loop"])
def test_a_hook_that_drives_the_loops_itself_breaks_no_assertion(hook, loop):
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
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("require", "Seam", "Assumption"):
                texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
                checked.update(word for text in texts for word in re.findall(r"\w+", str(text)))
            elif isinstance(node, ast.Assign) and re.search("NAMES$|^_CONNECTOR$", ast.unparse(node.targets[0])):
                checked.update(re.findall(r"\w+", ast.unparse(node.value).replace("\\n", " ")))
    assert len(used) > 30
    assert used - checked == {"_signals", "_spawn_results", "_see_others", "_may_exit"}  # Those of our own callbacks.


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
            found.update(name for name, each in vars(owner).items() if "lightning_ckpt_hooks" in type(each).__module__)

    fit(*callbacks, at("on_train_epoch_end", look), model=Model([1]))
    return found - {"__reduce_ex__"}  # That keeps the wrappers out of a pickle.


def test_a_callback_wraps_only_what_it_needs():
    inexact = partial(hooks.ExactResume, enabled=False)
    assert wrapped_by(hooks.FunctionHook(lambda *_: None, position="after_iter"), hooks.LogReducer()) == set()
    assert wrapped_by(hooks.SamplerEpochSetter()) == {"_load_combined_loader_states", "reset"}
    assert wrapped_by(hooks.IntervalCheckpoint("a", signals=()), inexact()) == {
        *("register_signal_handlers", "on_advance_end", "run", "_on_evaluation_end", "on_run_end"),
        *("_restore_modules_and_callbacks", "advance", "on_advance_start"),
        *("_evaluation_step", "on_batch_end", "_store_dataloader_outputs"),  # For `ckpt-hooks stop` in a validation.
    }
    assert "update_metrics" not in wrapped_by(hooks.IntervalCheckpoint("b"), inexact())


def test_only_the_reducer_on_several_ranks_takes_the_shortcut_around_to():
    def work(rank):
        monitor = hooks.EarlyStopper(monitor="score", mode="max")
        return "to" in wrapped_by(monitor, hooks.LogPrinter()), "to" in wrapped_by(hooks.LogReducer())

    assert on_ranks(work) == [(False, True)] * 2


def row_of(event, seam):
    said = [seam.assumes.text] if seam.assumes else []
    if seam.gap:
        first, second = seam.gap
        said.insert(0, f"comes between `{first}` and `{second}`" if first else f"comes before `{second}`")
    methods = ", ".join(f"`{each}`" for each in seam.methods.split())
    return f"| `{event.name}` | {seam.when} {methods} | {'; '.join(said) or 'assumes no order'} |"


def test_the_manual_shows_the_table():
    rows = [line for line in (ROOT / "docs/seams.md").read_text().splitlines() if re.match(r"\| `[A-Z_]+`", line)]
    assert rows == [row_of(event, seam) for event, seam in SEAMS.items()]
