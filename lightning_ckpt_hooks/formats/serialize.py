"""Turn a checkpoint or a state dict into the bytes of a file."""

from typing import IO, Any

import safetensors.torch
import torch

from lightning_ckpt_hooks.formats import left_out, metadata
from lightning_ckpt_hooks.formats.archive import write_archive
from lightning_ckpt_hooks.formats.footer import ChecksumWriter


def writes_safetensors(name: str) -> bool:
    return name.endswith(".safetensors")


def serialize(stream: IO[bytes], name: str, content: Any, description: dict[str, Any]) -> None:
    """The suffix of `name` chooses the format."""
    if writes_safetensors(name):
        if note := left_out.note_in(content):
            description = {**description, left_out.NOTE: note}
        header = {"format": "pt", metadata.KEY: metadata.encode(description).decode()}
        stream.write(safetensors.torch.save(_untied(content), header))
        return
    writer = ChecksumWriter(stream)
    write_archive(content, writer)
    writer.finish(description)


def tensors_in(content: Any) -> list[torch.Tensor]:
    """The plain tensors in plain dicts and lists, which is nearly all of a checkpoint."""
    found, left, seen = [], [content], set()
    while left:
        node = left.pop()
        if type(node) is torch.Tensor and not (node.is_nested or node.is_quantized):
            found.append(node)
        elif isinstance(node, dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            left += node.values() if isinstance(node, dict) else node
    return found


def require_dense_tensors(weights: dict[str, Any]) -> None:
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise ValueError(f"safetensors holds dense tensors only, and {key!r} is not one. Use the .pt format.")


def _untied(weights: dict[str, Any]) -> dict[str, torch.Tensor]:
    """safetensors cannot share memory, and a strict load needs every key, so tied weights are repeated."""
    require_dense_tensors(weights)
    seen, untied = set(), {}
    for key, tensor in weights.items():
        address = tensor.untyped_storage().data_ptr()
        untied[key] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    return untied
