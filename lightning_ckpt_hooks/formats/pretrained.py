"""Which files hold the weights of a Hugging Face model. This needs neither torch nor transformers."""

import json
import re
from functools import partial
from typing import IO

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.filesystems.retry import retrying
from lightning_ckpt_hooks.messages import listed

_NAMES = [
    stem + suffix + index
    for suffix in (".safetensors", ".bin")
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
    for index in ("", ".index.json")
]
"""In the order in which `from_pretrained` prefers them."""
_VARIANT = re.compile(r"\w*model\.(\w+\.(safetensors|bin)|(safetensors|bin)\.index\.\w+\.json)")
"""Such as `model.fp16.safetensors`."""


def weights_file(folder: Store) -> str | None:
    """The path of the one file, or of the index. `folder` is that of `save_pretrained`, or a model's in the cache."""
    if folder.is_file("refs/main"):
        with folder.open("refs/main") as stream:
            folder = folder.inner("snapshots").inner(stream.read(100).decode().strip())
    elif len(revisions := {name.partition("/")[0] for name in folder.inner("snapshots").files()}) == 1:
        folder = folder.inner("snapshots").inner(revisions.pop())
    if name := next(filter(folder.is_file, _NAMES), None):
        return folder.path(name)
    variants = [name for name in folder.files() if _VARIANT.fullmatch(name)] if folder.is_file("config.json") else []
    return folder.path(variants[0]) if len(variants) == 1 else None


def weight_map(index: IO[bytes]) -> dict[str, str]:
    """For each key, the name of its shard."""
    index.seek(0)
    names: dict[str, str] = json.loads(index.read())["weight_map"]
    if not names or any("/" in name for name in names.values()):
        raise ValueError("an index must name files that are beside it")
    return names


def shards_beside(index: str, store: Store, names: dict[str, str]) -> list[str]:
    shards = sorted(set(names.values()))
    if missing := [name for name in shards if not retrying(store, partial(store.is_file, name))]:
        raise FileNotFoundError(f"{index} lists shards that are not beside it: {listed(missing, limit=3)}.")
    return shards
