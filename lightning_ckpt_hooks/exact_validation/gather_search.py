"""Find out, without running it, whether code gathers results from all ranks. Such code counts on their padding."""

import itertools
import sys
from functools import cache
from types import FunctionType, ModuleType

from lightning_ckpt_hooks.torch_state.attributes import fields_of, is_installed, is_users
from lightning_ckpt_hooks.torch_state.code_search import CodeSearch, imports_of, instructions_of, names_in

_GATHERS = {
    *("all_gather", "all_gather_into_tensor", "all_gather_single", "_all_gather_base"),
    *("all_gather_object", "gather_object", "gather_all_tensors"),
}
_DIST_GATHER = ("dist", "gather"), ("distributed", "gather")
_READS_FILES = {"open", "load", "loadtxt", "read_csv", "read_parquet", "read_text", "read_bytes", "glob", "listdir"}


def may_know_of_ranks(thing: type | FunctionType) -> bool:
    """False for code from a package that does not use torch, such as scikit-learn or matplotlib."""
    package = str(thing.__module__).partition(".")[0]
    return is_users(thing) and (not is_installed(thing) or _uses_torch(package))


@cache
def _uses_torch(package: str) -> bool:
    """Judged by the package's imported modules, apart from its compatibility layers."""
    modules = (
        each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package and "compat" not in name
    )
    values = (value for each in modules for value in list(fields_of(each).values()))
    names = (
        each.__name__ if type(each) is ModuleType else each.__module__
        for each in values
        if type(each) in (ModuleType, type)
    )
    return any(str(name).partition(".")[0] in ("torch", "lightning", "pytorch_lightning") for name in names)


def gathering_function(search: CodeSearch) -> str | None:
    """The name of a function that gathers. Reading files after a barrier counts as a gather."""
    for function in search.functions:
        if gathers(function) or ("barrier" in names_in(function) and search.names & _READS_FILES):
            return function.__qualname__
    return search.functions[0].__qualname__ if search.library_functions() & _GATHERS else None


def gathers(function: FunctionType) -> bool:
    """Whether the function itself gathers. A bare `gather` does not count: it is usually `torch.gather`."""
    names = names_in(function)
    if names & _GATHERS or "gather" not in names:
        return bool(names & _GATHERS)
    words = (each.argval for each in instructions_of(function) if isinstance(each.argval, str))
    return any(pair in _DIST_GATHER for pair in itertools.pairwise(words))


def unreadable_function(search: CodeSearch) -> str | None:
    """The name of a function that cannot be analysed: it imports an unloaded module, or builds a gather's name."""
    for function in search.functions:
        texts = (each for each in function.__code__.co_consts if isinstance(each, str) and each.isidentifier())
        builds_name = "getattr" in names_in(function) and any("gather" in each for each in texts)
        imports = () if is_installed(function) else imports_of(function)  # Lazy imports are common in packages.
        if builds_name or any(each not in sys.modules and _may_gather(each) for each in imports):
            return function.__qualname__
    return None


def _may_gather(module: str) -> bool:
    plain = {"matplotlib", "seaborn", "pandas", "scipy", "sklearn", "PIL", "cv2", "wandb"} | sys.stdlib_module_names
    return module.partition(".")[0] not in plain
