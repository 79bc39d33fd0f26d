"""A folder from elsewhere is data. That a run is this user's own is recorded outside it, where no sender can write."""

import contextlib
import json
from pathlib import Path

from nbkit.config import Config
from nbkit.errors import ConfigError
from nbkit.store.folder import RunFolder
from nbkit.system.digests import file_digests, value_digest
from nbkit.system.files import cache_dir, read_json, write_json

_NAMES_CODE = ("*.py", "config.json", "tokenizer_config.json")


def vouch_for(folder: RunFolder) -> None:
    """Record that the folder's settings, and any code in it, are what this user asked for."""
    with contextlib.suppress(OSError):  # without the record, the user is asked
        write_json(_record(folder), _state(folder))


def is_own(folder: RunFolder) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return bool(read_json(_record(folder)) == _state(folder))
    return False


def check_trust(folder: RunFolder) -> None:
    """Before anything loads the run's model."""
    if folder.trust_remote_code is None and _asks_for_trust(folder.config()) and not is_own(folder):
        raise ConfigError(
            f"The run in {folder.path} asks to run its model's own code, and this machine has no record that you made "
            f"it as it is. If you trust it, open it as `nbkit.Run({str(folder.path)!r}, trust_remote_code=True)`, or "
            "add --trust-remote-code to the command."
        )
    if folder.trust_remote_code is False and _asks_for_trust(folder.config()):
        raise ConfigError(
            f"The `trainer_args` in {folder.config_file} trust remote code. Pass `trust_remote_code=True`."
        )


def _asks_for_trust(config: Config) -> bool:
    return config.trust_remote_code or "trust_remote_code" in json.dumps(config.trainer_args)


def _record(folder: RunFolder) -> Path:
    return cache_dir("own-runs") / f"{value_digest(str(folder.path))}.json"


def _state(folder: RunFolder) -> str:
    """So that the record does not cover a folder that has come back from somebody else to the same place."""
    files = [folder.config_file]
    if _asks_for_trust(Config.load(folder.config_file)):
        parts = (folder.data, folder.start, folder.adapter, folder.model)
        files += [file for part in parts for pattern in _NAMES_CODE for file in part.rglob(pattern) if file.is_file()]
    return value_digest([folder.owner, file_digests({str(file.relative_to(folder.path)): file for file in files})])
