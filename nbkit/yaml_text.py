"""YAML as people mean it, for settings files and the form alike."""

import copy
import functools
import re
from typing import Any

import yaml

MOST_CHARACTERS = 2**22  # of a file, and of what its aliases stand for
_DEEPEST = 40
_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 1e-8 as text, 11:30 as 690 and 010 as 8. These are the rules of 1.2, with 1.1's underscores and its
# words for true and false: as text, `no` would switch a trainer's argument on.
_PLAIN_VALUES = {
    "bool": r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "int": r"[-+]?[0-9][0-9_]*|0x[0-9a-fA-F]+",
    "float": r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either version of YAML would read as something else."""


def _whole_number(loader: _Loader, node: yaml.ScalarNode) -> int:
    return int(node.value.replace("_", ""), 16 if node.value.startswith("0x") else 10)


_Loader.yaml_implicit_resolvers = {}
_Loader.add_constructor(f"{_TAG}int", _whole_number)
for _kind, _pattern in _PLAIN_VALUES.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(_TAG + _kind, re.compile(f"({_pattern})$"), None)


def write_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_yaml(text: str | bytes) -> Any:
    """Raises yaml.YAMLError."""
    return copy.deepcopy(_parsed(text))


@functools.lru_cache(maxsize=4)  # a run's config is read again and again
def _parsed(text: str | bytes) -> Any:
    _check_size(text)
    try:
        return yaml.load(text, _Loader)
    except (ValueError, KeyError, AttributeError) as error:  # a value that does not suit its tag
        raise yaml.YAMLError(f"it has a value that cannot be read ({error!s:.100}).") from None


def _check_size(text: str | bytes) -> None:
    """Before anything is built: nine lines of aliases of aliases stand for a billion values."""
    size, sizes, opened = 0, {}, []
    too_large = yaml.YAMLError(
        f"it stands for more than {MOST_CHARACTERS:,} characters, counting each alias in full. Shorten it, and keep "
        "data in a file of its own."
    )
    if len(text) > MOST_CHARACTERS:
        raise too_large
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size, sizes[event.anchor] = size + 1, MOST_CHARACTERS  # until it ends, an alias would make it hold itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = size - before
        if size > MOST_CHARACTERS:
            raise too_large
        if len(opened) > _DEEPEST:
            raise yaml.YAMLError(f"it is nested more than {_DEEPEST} deep. Flatten it.")
