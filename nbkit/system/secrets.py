"""Finding the Hub token."""

import importlib
import os

from nbkit.formatting import printable
from nbkit.redaction import redact
from nbkit.system.platforms import current_platform

_TOKEN_NAMES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_TOKEN")


def hub_token() -> str | None:
    """The token from the environment or the platform's secrets. Colab answers only in the kernel."""
    for lookup in (os.environ.get, _platform_secret):
        for name in _TOKEN_NAMES:
            if token := lookup(name):
                return token.strip()
    return None


def _platform_secret(name: str) -> str | None:
    platform = current_platform()
    try:
        if platform == "kaggle":
            return importlib.import_module("kaggle_secrets").UserSecretsClient().get_secret(name)
        if platform == "colab":
            return importlib.import_module("google.colab.userdata").get(name)
    except Exception:  # each platform has its own errors for a missing secret, and public models need none
        pass
    return None


def plain(text: str) -> str:
    """`text` as it may be shown: printable, and without secrets."""
    return redact(printable(text))
