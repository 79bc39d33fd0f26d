"""YAML as people mean it, for settings files and the form alike."""

import re
from typing import Any

import yaml

_NUMERIC_TEXT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_FLAGS = re.compile(r"(true|True|false|False)$")


class _Loader(yaml.SafeLoader):
    """Reads `1e-8` as a number and `no` as text, as trainer settings need, where YAML 1.1 does the opposite."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, _FLAGS if tag.endswith(":bool") else pattern) for tag, pattern in rules if "timestamp" not in tag]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _NUMERIC_TEXT, list("-+.0123456789"))


def read_yaml(text: str | bytes) -> Any:
    """Raises yaml.YAMLError."""
    return yaml.load(text, _Loader)
