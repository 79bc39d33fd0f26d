"""Preference fine-tuning from a notebook, one process per GPU."""

from nbkit.config import Config
from nbkit.errors import ConfigError, DataError, NbkitError, RunError
from nbkit.version import VERSION as __version__

__all__ = ["Config", "ConfigError", "DataError", "NbkitError", "RunError", "__version__"]
