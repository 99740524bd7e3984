"""Find out, without running it, whether evaluation code relies on the batches that a padded sampler gives."""

from types import FunctionType

from lightning_ckpt_hooks.torch_state.attribute_use import AttributeUse
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch, instructions_of, names_in

_COLLECTS = {"append", "extend"}
_WRITES = {"open", "save", "savez", "dump", "to_csv", "to_parquet", "write_text", "write_bytes"}
_STACKS, _JOINS = {"stack", "array", "asarray", "mean"}, {"cat", "concat", "concatenate", "hstack", "vstack"}
_SYNCS = {"compute", "reduce", "all_reduce", "barrier", "broadcast"}
_BATCH_COUNTS = {"num_val_batches", "num_test_batches", "val_dataloaders", "test_dataloaders"}


def _naming(search: CodeSearch, names: set[str]) -> str | None:
    return next((each.__qualname__ for each in search.functions if names & names_in(each)), None)


def keeps_outputs(steps: CodeSearch, end: CodeSearch) -> str | None:
    """The name of a function that keeps outputs in a file, or in a list that outlives the evaluation."""
    lists = AttributeUse(steps.functions).appended
    are_used_up = bool(lists) and lists == AttributeUse(end.functions).assigned
    return _naming(steps, _WRITES if are_used_up else _COLLECTS | _WRITES) or _naming(end, _WRITES)


def squeezes(steps: CodeSearch) -> str | None:
    return _naming(steps, {"squeeze"})


def stacks_outputs(steps: CodeSearch, end: CodeSearch) -> str | None:
    """The name of a function that stacks the steps' outputs, which fails unless all batches have one size."""
    return _naming(end, _STACKS) if steps.names & _COLLECTS and not end.names & _JOINS else None


def counts_batches(steps: CodeSearch, end: CodeSearch) -> str | None:
    """The name of a function that reads the number of batches, or may start a collective in only some batches."""
    choosing = (each.__qualname__ for each in steps.functions if _may_sync(each) and _chooses_batches(each))
    return _naming(end, _BATCH_COUNTS) or next(choosing, None)


def counts_ranks(end: CodeSearch) -> str | None:
    """The name of a function that computes with the world size, and so assumes equal shares per rank."""
    for function in end.functions:
        steps = instructions_of(function)
        for place, step in enumerate(steps):
            is_size = step.opname.startswith("LOAD_") and step.argval in ("world_size", "get_world_size")
            if is_size and all(each.opname != "COMPARE_OP" for each in steps[place : place + 5]):
                return function.__qualname__
    return None


def _may_sync(function: FunctionType) -> bool:
    keywords = (each for each in function.__code__.co_consts if type(each) is tuple)
    return bool(names_in(function) & _SYNCS) or any("sync_dist" in each for each in keywords)


def _chooses_batches(function: FunctionType) -> bool:
    """Whether the function compares `batch_idx` with anything but 0."""
    steps = instructions_of(function)
    names = function.__code__.co_varnames[2:3] if function.__name__.endswith("_step") else ("batch_idx",)
    for place, step in enumerate(steps):
        loaded = step.argval if type(step.argval) is tuple else (step.argval,)  # Python 3.13 loads two at once.
        if step.opname.startswith("LOAD_FAST") and set(names) & set(loaded):
            after = steps[place + 1 : place + 13]
            is_first = after[0].argval == 0 and after[1].opname == "COMPARE_OP"
            if not is_first and any(each.opname == "COMPARE_OP" for each in after):
                return True
    return False
