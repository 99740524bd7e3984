"""Files of `torch.save` that are no zip: five pickles, and then each storage after its length. This needs no torch."""

import os
from typing import IO, Any

from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.skim import Inert, Skimmer

_ITEM_BYTES = {
    **dict.fromkeys(("Bool", "Byte", "Char", "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4", "Untyped"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int", "QInt32"), 4),
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}


class _Measurer(Skimmer):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.sizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "torch" and name.endswith("Storage"):
            return _ITEM_BYTES.get(name.removesuffix("Storage"), 0)
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "storage":
            _, item_bytes, key, _, length, *_ = reference
            self.sizes[key] = item_bytes * length
        return Inert  # The other kind of reference is to a module's class.


def read(stream: IO[bytes]) -> Any:
    """The file's plain data, as `skim` gives it. The format has no checksum, so this detects only truncation."""
    stream.seek(0)
    for _ in "magic number", "protocol", "system":
        Skimmer(stream).load()
    measurer = _Measurer(stream)
    content = measurer.load()
    data_bytes = sum(8 + measurer.sizes[key] for key in Skimmer(stream).load())
    if stream.tell() + data_bytes > stream.seek(0, os.SEEK_END):
        raise Damaged("it is cut short")
    return content
