"""Where well-known data libraries need more than `state_dict` and `load_state_dict`. None is imported here."""

from typing import Any

from lightning_ckpt_hooks.torch_state.loader_parts import is_from, parts


def end_restoring(loader: Any) -> None:
    """Make the next iterator start an epoch, after one that went on from a loaded state."""
    # litdata clears this only when an iterator is run past its last batch, which Lightning never does.
    if is_from(loader, "litdata"):
        loader.restore = False
    for part in parts(loader):
        if is_from(part, "datasets") and hasattr(part, "_starting_state_dict"):  # Or every epoch starts from it.
            part._starting_state_dict = None


def forget_loaded_state(loader: Any) -> None:
    """For a replay: the user's own `load_state_dict` may have given the loader or its stream a later one."""
    end_restoring(loader)
    if is_from(loader, "torchdata") and hasattr(loader, "next_iter_state"):
        loader.next_iter_state = None


def has_shuffle_buffer(loader: Any) -> bool:
    return any(is_from(each, "datasets") and "BufferShuffled" in type(each).__name__ for each in parts(loader))


def counts_its_epochs(part: Any) -> bool:
    """webdataset's stages shuffle by how often they have been run."""
    return is_from(part, "webdataset") and isinstance(getattr(part, "epoch", None), int)


def passes_of(loader: Any) -> int | None:
    """litdata's loader shuffles by how often it has been iterated."""
    return getattr(loader, "current_epoch", None) if is_from(loader, "litdata") else None


def set_passes(loader: Any, passes: int | None) -> None:
    if passes is not None and passes_of(loader) is not None:
        loader.current_epoch = passes
