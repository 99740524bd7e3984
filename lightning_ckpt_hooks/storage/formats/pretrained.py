"""Which files hold the weights of a Hugging Face model. This needs neither torch nor transformers."""

import json
from typing import IO

from lightning_ckpt_hooks.storage.stores.base import Store

_NAMES = [
    stem + suffix + index
    for suffix in (".safetensors", ".bin")
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
    for index in ("", ".index.json")
]
"""In the order in which `from_pretrained` prefers them."""


def weights_file(folder: Store) -> str | None:
    """The path of the one file, or of the index. `folder` is that of `save_pretrained`, or a model's in the cache."""
    if folder.is_file("refs/main"):
        with folder.open("refs/main") as stream:
            folder = folder.inner("snapshots").inner(stream.read(100).decode().strip())
    return next((folder.path(name) for name in _NAMES if folder.is_file(name)), None)


def shard_names(index: IO[bytes]) -> list[str]:
    index.seek(0)
    names = sorted(set(json.loads(index.read())["weight_map"].values()))
    if not names or any("/" in name for name in names):
        raise ValueError("an index must name files that are beside it")
    return names
