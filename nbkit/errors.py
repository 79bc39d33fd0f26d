"""The errors that users see. Each message says what happened, where, and what to change."""

from collections.abc import Mapping
from pathlib import Path


class NbkitError(Exception):
    """The base of every error that nbkit raises on purpose."""


class ConfigError(NbkitError):
    """A setting is wrong. `fields` maps each offending field to what is wrong with it."""

    def __init__(self, message: str, fields: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.fields = dict(fields or {})


class DataError(NbkitError):
    """The data cannot be read or used."""


class RunError(NbkitError):
    """A run or a launch failed. `rank` is the first rank that did, and `log` the file that holds its output."""

    def __init__(self, message: str, rank: int | None = None, log: Path | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.log = log


def field_error(name: str, problem: str) -> ConfigError:
    """For one wrong setting, which the form then flags. `problem` continues a sentence that starts with its name."""
    return ConfigError(f"`{name}` {problem}", {name: problem})
