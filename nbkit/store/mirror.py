"""A copy of a run in a private Hub repository, for machines whose disk goes with them."""

import threading
from pathlib import Path

from nbkit.errors import RunError
from nbkit.hub import hub_client, hub_failures
from nbkit.store import checkpoints, integrity
from nbkit.store.event_log import EventWriter
from nbkit.store.folder import MOVABLE, RunFolder
from nbkit.system.files import read_json

_PARTS = ["config.yaml", "run.json", "base.json", "settings.json", "plan.json", "events/*"]


class Mirror:
    """Uploads in the background, so that training never waits for the network."""

    def __init__(self, folder: RunFolder, repo: str, events: EventWriter) -> None:
        self._folder, self._repo, self._events = folder, repo, events
        self._thread: threading.Thread | None = None

    def request(self) -> None:
        """Upload the newest checkpoint, unless the one before is still on its way."""
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._upload, daemon=True)
            self._thread.start()

    def finish(self) -> None:
        if self._thread:
            self._thread.join()
        if checkpoints.saved(self._folder) or self._folder.result().exists():
            self._upload()

    def _upload(self) -> None:
        newest = [f"checkpoints/{path.name}/*" for path in checkpoints.saved(self._folder)[-1:]]
        parts = [f"{self._folder.place(name).name}/*" for name in MOVABLE]
        try:
            integrity.check_links(self._folder)
            hub = hub_client()
            hub.upload_folder(
                repo_id=self._repo,
                folder_path=self._folder.path,
                allow_patterns=_PARTS + parts + newest,
                delete_patterns=["checkpoints/*"],
                ignore_patterns=["*/README.md"],  # the Hub rejects a model card whose base is a local folder
                commit_message="Mirror the run",
            )
            hub.super_squash_history(self._repo)  # or every old checkpoint would count against the account's storage
        except Exception as error:  # whatever the network does, the run goes on
            self._events.note(f"The run could not be copied to {self._repo}: {error}", "warning")


def holds_a_run(repo: str) -> bool:
    """Check that `repo` is private, and is a mirror or empty."""
    hub = hub_client()
    with hub_failures(repo):
        hub.create_repo(repo, private=True, exist_ok=True)
        if not hub.repo_info(repo).private:
            raise RunError(f"{repo} is public, and a mirror holds your data. Name a new or private `mirror_repo`.")
        files = set(hub.list_repo_files(repo)) - {".gitattributes"}
    if files and "run.json" not in files:
        raise RunError(f"{repo} holds other files, which a mirror would replace. Name a new `mirror_repo`.")
    return bool(files)


def fetch(repo: str, folder: RunFolder) -> None:
    """Download the run in `repo`, or check that it is the one that `folder` has."""
    hub = hub_client()
    with hub_failures(repo):
        if not folder.exists():
            with folder.receiving() as draft:
                hub.snapshot_download(repo, local_dir=draft)
        elif read_json(Path(hub.hf_hub_download(repo, "run.json")))["created"] != folder.header()["created"]:
            raise RunError(f"{repo} mirrors another run than {folder.path}. Name a new `mirror_repo`.")
