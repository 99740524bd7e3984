"""Turn any collective into an error, for work that must not wait for ranks that may be dead."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode  # torch's documented way to see every operator.


class NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"a hook or the optimizer needs the other ranks, for {func}")
        return func(*args, **(kwargs or {}))
