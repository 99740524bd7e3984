"""Remove what a write has left. The outage that has ended the write may prevent that too, so it is tried again."""

import weakref

from lightning_ckpt_hooks.filesystems.base import PARTIAL, Store

_left: "weakref.WeakKeyDictionary[Store, set[str]]" = weakref.WeakKeyDictionary()


def discard(store: Store, hidden: str) -> None:
    """`hidden` is a temporary file or folder, or the marker of an incomplete one, which then goes with it."""
    try:
        if hidden.endswith(PARTIAL) and store.stat(hidden):
            store.remove_folder(hidden[1 : -len(PARTIAL)])
        store.remove_folder(hidden)
    except Exception:  # The next run removes it at the latest.
        _left.setdefault(store, set()).add(hidden)


def discard_again(store: Store) -> None:
    """Call this with the folder's lock, while no save is writing to it."""
    for hidden in _left.pop(store, ()):
        discard(store, hidden)
