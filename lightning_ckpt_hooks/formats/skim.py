"""Read the plain data of a pickle, and run none of it."""

import io
import pickle
import zipfile
from collections import OrderedDict
from typing import IO, Any

from lightning_ckpt_hooks.formats.footer import Damaged
from lightning_ckpt_hooks.formats.kinds import UnknownFormat

_MAX_PICKLE = 100 << 20


class Inert:
    """Stands in for every class and function that a pickle names, so that none is imported or called."""

    state: Any = None
    """What the real object would have been given, commonly a dict of its attributes."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def _ignore(self, *args: object, **kwargs: object) -> "Inert":
        return self

    __call__ = __setitem__ = append = extend = add = _ignore


def stand_in(module: str, name: str) -> type:
    return OrderedDict if (module, name) == ("collections", "OrderedDict") else Inert


class Skimmer(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], **_: object) -> None:
        super().__init__(stream, encoding="latin1")  # Python 2 pickled text and bytes alike.

    def find_class(self, module: str, name: str) -> Any:
        return stand_in(module, name)

    def persistent_load(self, reference: Any) -> Any:
        return None


def skim_pickle(data: bytes) -> Any:
    """Its dicts, lists, numbers and strings, with a stand-in for all else."""
    return Skimmer(io.BytesIO(data)).load()


def skim(stream: IO[bytes]) -> Any:
    """`skim_pickle`, for a file of `torch.save`."""
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/data.pkl"):
                if member.file_size > max(_MAX_PICKLE, 2 * member.compress_size):
                    raise Damaged("its pickle unpacks to far more than a checkpoint's")
                if not has_checksums(archive):
                    del member.CRC
                return skim_pickle(archive.read(member))  # The read checks the CRC first, if there is one.
    raise UnknownFormat("it is a zip without a checkpoint in it")


def has_checksums(archive: zipfile.ZipFile) -> bool:
    """False for a file that was saved with torch's checksums turned off."""
    return any(member.CRC for member in archive.infolist())
