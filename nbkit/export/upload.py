"""`run.push_to_hub()`: an export, uploaded."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from nbkit.errors import ConfigError, NbkitError, RunError
from nbkit.export.exporting import Options, check_options, export, hide_local_base
from nbkit.jobs.tasks import Wait
from nbkit.store.folder import RunFolder
from nbkit.store.trust import check_trust
from nbkit.system.files import cache_dir
from nbkit.system.secrets import hub_token

_TOKEN_ADVICE = "Put a token with write access in HF_TOKEN (on Kaggle under Add-ons > Secrets, on Colab under the key)."
# An earlier upload's files that would be loaded in place of the new ones, or beside them.
_STALE = [
    "model.safetensors", "model-*.safetensors", "model.safetensors.index.json", "config.json",
    "adapter_model.safetensors", "adapter_config.json",
]  # fmt: skip


def push_to_hub(folder: RunFolder, repo: str, options: Options, private: bool, overwrite: bool, wait: Wait) -> str:
    """The repository is checked before the export, which takes minutes."""
    check_options(folder, options)
    if options.format != "adapter":
        check_trust(folder)
    token = hub_token() or huggingface_hub.get_token()
    if not token:
        raise RunError(f"Uploading needs a Hub token. {_TOKEN_ADVICE}")
    hub = huggingface_hub.HfApi(token=token)
    with _explained(repo):
        url = hub.create_repo(repo, private=private, exist_ok=True)
        repo = url.repo_id  # with its owner
        _check_repo(hub, repo, private, overwrite)
    # In the cache, because the working folder is small on Kaggle.
    with tempfile.TemporaryDirectory(dir=cache_dir("uploads")) as scratch:
        exported = export(folder, Path(scratch) / repo.rpartition("/")[2], options, wait)
        hide_local_base(exported)
        with _explained(repo):
            said = f"Upload the {options.format} export"
            hub.upload_folder(repo_id=repo, folder_path=exported, delete_patterns=_STALE, commit_message=said)
    return str(url)


def _check_repo(hub: huggingface_hub.HfApi, repo: str, private: bool, overwrite: bool) -> None:
    if bool(hub.repo_info(repo).private) != private:
        raise ConfigError(
            f"{repo} exists and is {'public' if private else 'private'}, and an upload does not change that. Name a "
            f"new repository, or pass `private={not private}`."
        )
    files = set(hub.list_repo_files(repo)) - {".gitattributes"}
    if "run.json" in files:
        raise ConfigError(f"{repo} is a run's mirror, which holds its data. Name another repository.")
    if files and not overwrite:
        raise ConfigError(f"{repo} has files in it. Name a new repository, or pass `overwrite=True` to replace them.")


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except NbkitError:
        raise
    except hub_errors.HFValidationError as error:
        raise ConfigError(f'{repo!r} cannot name a repository: {error} Write it as "owner/name".') from None
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        advice = (
            _TOKEN_ADVICE if refused else "Check that the internet is on (on Kaggle under Settings), and try again."
        )
        raise RunError(f"The upload to {repo} failed: {error}\n{advice}") from None
