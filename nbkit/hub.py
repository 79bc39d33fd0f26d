"""Talking to the Hub: with the user's token, and with errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub

from nbkit.errors import RunError
from nbkit.system.secrets import hub_token


def hub_client() -> Any:
    """The Hub's own look-up of a token does not know Kaggle's secrets."""
    return huggingface_hub.HfApi(token=hub_token())


@contextmanager
def hub_failures(name: str) -> Iterator[None]:
    """Turn the Hub's errors about the repository `name` into ones that say what to do."""
    from huggingface_hub import errors as hub_errors  # slow to import, and most callers never need the Hub

    token = "put a token in HF_TOKEN (on Kaggle under Add-ons > Secrets, on Colab under the key icon)"
    try:
        yield
    except hub_errors.GatedRepoError:
        raise RunError(f"{name} is gated. Accept its terms at https://huggingface.co/{name} and {token}.") from None
    except hub_errors.RevisionNotFoundError:
        raise RunError(f"{name} has no such branch, tag or commit on the Hub. Check `revision`.") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise RunError(
            f"{name} is neither a folder nor on the Hub. Check the spelling; if it is private, {token}."
        ) from None
    except (hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
        raise RunError(
            f"The Hub cannot be reached, and {name} is not in the cache. Turn the internet on (on Kaggle under "
            "Settings), or name a local folder."
        ) from None
    except hub_errors.HfHubHTTPError as error:
        raise RunError(
            f"The Hub answered {error.response.status_code} for {name}. Check the name; if it is private or gated, "
            f"{token}."
        ) from None
