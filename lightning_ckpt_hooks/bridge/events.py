"""The points of a run that features subscribe to. `loops.py` has the source of each."""

from enum import Enum, IntEnum, auto


class Order(IntEnum):
    """When a subscriber runs within one event. This keeps collectives in the same order on all ranks."""

    TRACK = auto()
    SYNC = auto()
    MEASURE = auto()
    DECIDE = auto()
    SAVE = auto()
    EXIT = auto()


class Event(Enum):
    # Training.
    OPTIMIZERS_MADE = auto()  # They are as configured. A checkpoint's state for them comes later.
    RESTORED = auto()  # All is loaded. Training starts next, unless it is finished.
    BEFORE_TRAIN_ITERATOR = auto()
    TRAIN_LOADERS_RESTORED = auto()  # Loader states are loaded, and there is no iterator yet.
    EPOCH_START = auto()
    BATCH_START = auto()
    STEP_BEGINS = auto()  # The gradients are ready, and an optimizer changes the weights next.
    BATCH_TRAINED = auto()  # The `on_train_batch_end` hooks come next.
    BATCH_HOOKS_DONE = auto()
    BATCH_LOGGED = auto()
    BATCH_END = auto()  # A validation may come next.
    BEFORE_VALIDATION = auto()  # The sanity check has none of these three.
    VALIDATION_END = auto()  # Its values are known. The `on_validation_end` hooks come next.
    VALIDATION_DONE = auto()
    BATCH_DONE = auto()  # The batch and its validation are over.
    BEFORE_EPOCH_HOOKS = auto()
    BEFORE_MONITORS = auto()  # Only stock monitors have yet to see `on_train_epoch_end`.
    EPOCH_HOOKS_DONE = auto()
    EPOCH_DONE = auto()
    BEFORE_TRAIN_END = auto()
    TRAIN_END = auto()
    TRAIN_DONE = auto()
    FIT_LOOP_DONE = auto()  # Also where Lightning has skipped training.
    TEARDOWN = auto()
    EXCEPTION = auto()

    # Any validation or test loop, the sanity check too.
    BEFORE_VAL_ITERATOR = auto()
    EVAL_START = auto()
    EVAL_BATCH_START = auto()  # With the index of its loader.
    EVAL_STEP = auto()  # The hooks at the batch's start have run.
    EVAL_BATCH_END = auto()
    EVAL_LOADER_END = auto()  # Also once more, after the last loader.
    EVAL_HOOKS_DONE = auto()

    # With the arguments of `self.log`.
    VALUE_LOGGED = auto()

    # Calls that a subscriber may change or leave out. Its first argument is a function that makes the call.
    LOAD_CHECKPOINT = auto()
    READ_CHECKPOINT = auto()
    LOAD_WEIGHTS = auto()
    DUMP_WEIGHTS = auto()
    DUMP_OPTIMIZER = auto()
    READ_VALUES = auto()
    MOVE_VALUE = auto()
    BUILTIN_SAVER_STEP = auto()
    SIGTERM_BROADCAST = auto()
    SIGTERM_CHECK = auto()
    SET_UP_TRAIN_DATA = auto()
    SET_UP_VAL_DATA = auto()
    FINDER_SEARCH = auto()
    RUN_STAGE = auto()
    RESET_EVAL_LOOP = auto()
    EVALUATE = auto()
    RUN_EVAL_STEP = auto()
    END_EPOCH = auto()
    START_EPOCH_LOOP = auto()
    IS_VALIDATION_DUE = auto()

    # Calls outside any run.
    CHOOSE_CKPT_PATH = auto()
    PREPARE = auto()
    SAVE_CHECKPOINT = auto()
    LAUNCH = auto()
    SEND_RESULTS = auto()
    RECEIVE_RESULTS = auto()

    # Announced by the package itself.
    ATTACHED = auto()  # Every callback has subscribed.
    STATE_LOADED = auto()  # With the checkpoint that this run goes on from.
    STATE_SAVED = auto()  # With a checkpoint, anyone's, that has just got our key.
    BEFORE_WORKERS = auto()  # With loaders whose workers we start ourselves.
    SUSPENDING = auto()  # A hook has called `validate` or `test`, with whether that is on this Trainer.
