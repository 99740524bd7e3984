"""What some functions do with attributes, by name: read them, add to them, or set them anew."""

from collections.abc import Iterable
from types import FunctionType

from lightning_ckpt_hooks.torch_state.code_search import instructions_of

_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_CLOCKS = "time", "perf_counter", "monotonic", "now"
_ADDS = "append", "appendleft", "extend", "add", "update"


class AttributeUse:
    def __init__(self, functions: Iterable[FunctionType]) -> None:
        self.read: set[str] = set()
        self.added_to: set[str] = set()
        """Changed with `+=` or `append`, which does not count as a read."""
        self.set_anew: set[str] = set()
        """Assigned by a function that has not read them first, or assigned from a clock."""
        self.assigned: set[str] = set()
        """Assigned or cleared."""
        self.appended: set[str] = set()
        for function in functions:
            self._see(function)

    def _see(self, function: FunctionType) -> None:
        steps = instructions_of(function)
        loaded: set[str] = set()
        for place, (before, step, after) in enumerate(zip(steps, steps[1:], steps[2:], strict=False), start=1):
            name = step.argval
            if step.opname == "STORE_ATTR":
                self.assigned.add(name)
                is_a_time = any(
                    each.argval in _CLOCKS
                    for each in steps[max(place - 4, 0) : place]
                    if each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST"
                )
                if name not in loaded or is_a_time:
                    self.set_anew.add(name)
            elif step.opname in _LOADS:
                method = after.argval if after.opname in _LOADS else None
                if method in ("append", "extend"):
                    self.appended.add(name)
                if method == "clear":
                    self.assigned.add(name)
                    self.set_anew.update({name} - loaded)
                elif method in _ADDS or before.opname in ("COPY", "DUP_TOP"):
                    self.added_to.add(name)
                else:
                    self.read.add(name)
                loaded.add(name)
