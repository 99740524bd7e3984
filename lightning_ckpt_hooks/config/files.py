"""Read a YAML or JSON file as plain data."""

import json
import os
import re
from typing import Any

import fsspec
import yaml

MAX_BYTES = 128 << 10
MAX_DEPTH = 32
MAX_VALUES = 50_000
SUFFIXES = (".yaml", ".yml", ".json")
_TOO_DEEP = f"it is nested deeper than {MAX_DEPTH} levels"


def read(path: str | os.PathLike[str]) -> Any:
    name = os.fspath(path)
    fs, inner = fsspec.core.url_to_fs(name)
    with fs.open(inner, "rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is too large: the limit is {MAX_BYTES >> 10} KiB")
        text = _decode(data)
        content = (_json if name.lower().endswith(".json") else _yaml)(text) if text.strip() else None
        if content is None:
            raise ValueError("it is empty")
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the config {name}: {error}") from None
    return content


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _json(text: str) -> Any:
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [content]
    for _ in range(MAX_DEPTH):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [child for each in nested for child in (each.values() if isinstance(each, dict) else each)]
    if any(isinstance(each, dict | list) for each in level):
        raise ValueError(_TOO_DEEP)
    return content


def _yaml(text: str) -> Any:
    _require_small(text)
    return yaml.load(text, _Loader)


def _require_small(text: str) -> None:
    """Count values with aliases expanded, before anything is built."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        total += 1
        if len(opened) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if total > MAX_VALUES:
            raise ValueError(f"it is too large: it holds more than {MAX_VALUES} values, aliases included")


class _Loader(yaml.SafeLoader):
    """Numbers as people mean them. YAML 1.1 reads 1e-3 as text, 010 as 8 and 1:30 as 90."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, OverflowError):  # PyYAML trusts a tag such as `!!bool`.
            kind = node.tag.removeprefix(_TAG)
            raise ValueError(f"the value in line {node.start_mark.line + 1} is no {kind}") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode):  # A tag such as `!!map` brings any node here.
            _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("null", "bool", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _name, _pattern in ("int", r"[-+]?\d+(_\d+)*$"), ("float", r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?$"):
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(_pattern), list("+-.0123456789"))  # type: ignore[no-untyped-call]
_Loader.add_constructor(_TAG + "int", lambda loader, node: int(node.value))
