"""Read a YAML or JSON file as plain data."""

import json
import os
import re
from typing import Any

import fsspec
import yaml

_MAX_BYTES = 128 << 10
"""A checkpoint that is passed by mistake must not be parsed."""
SUFFIXES = (".yaml", ".yml", ".json")


def read(path: str | os.PathLike[str]) -> Any:
    name = os.fspath(path)
    fs, inner = fsspec.core.url_to_fs(name)
    with fs.open(inner, "rb") as stream:
        data = stream.read(_MAX_BYTES + 1)
    try:
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is too large: the limit is {_MAX_BYTES >> 10} KiB")
        text, is_json = data.decode(json.detect_encoding(data)), name.lower().endswith(".json")
        content = json.loads(text, object_pairs_hook=_without_repeats) if is_json else yaml.load(text, _Loader)
        if content is None:
            raise ValueError("it is empty")
    except Exception as error:  # A parser may raise anything at a bad file.
        advice = " Save the file as UTF-8." if isinstance(error, UnicodeDecodeError) else ""
        raise ValueError(f"Cannot read the config {name}: {error}{advice}") from None
    return content


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Both parsers would drop the first of two callbacks with one key, and say nothing."""
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """Numbers as people mean them. YAML 1.1 reads 1e-3 as text, 010 as 8 and 1:30 as 90."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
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
