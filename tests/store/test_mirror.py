"""Mirroring to the Hub, with a folder standing in for the repository."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub.utils import filter_repo_objects

import nbkit
from nbkit import RunError
from tests import faults
from tests.ranks import assert_same_weights, notes


class FolderHub:
    """The calls of HfApi that a mirror makes."""

    def __init__(self, root, private=True):
        self.root, self.private = root, private

    def create_repo(self, repo, private, exist_ok):
        assert private
        self.root.mkdir(exist_ok=exist_ok)

    def repo_info(self, repo):
        return SimpleNamespace(private=self.private)

    def list_repo_files(self, repo, root=None):
        return [str(path.relative_to(root or self.root)) for path in (root or self.root).rglob("*") if path.is_file()]

    def upload_folder(self, repo_id, folder_path, allow_patterns, delete_patterns, ignore_patterns, commit_message):
        for name in filter_repo_objects(self.list_repo_files(repo_id), allow_patterns=delete_patterns):
            (self.root / name).unlink()
        names = self.list_repo_files(repo_id, folder_path)
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder_path / name, self.root / name)

    def super_squash_history(self, repo):
        pass

    def snapshot_download(self, repo, local_dir):
        for name in self.list_repo_files(repo):
            (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / name, local_dir / name)

    def hf_hub_download(self, repo, name):
        return self.root / name


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FolderHub(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.HfApi", lambda token: hub)
    return hub


@pytest.fixture
def train(tiny_model, pairs_file, tmp_path):
    shared = {"model": tiny_model, "data": pairs_file, "batch_size": 4, "mirror_repo": "me/run"}
    return lambda **fields: nbkit.train(**shared | {"output_dir": tmp_path / "run"} | fields)


def test_a_run_whose_machine_is_gone_resumes_from_its_mirror(hub, train, tmp_path, monkeypatch):
    site, stop = tmp_path / "site", tmp_path / "run" / "stop"
    faults.inject(
        monkeypatch,
        site,
        f"if first_time(): during_training(lambda n, _: open({str(stop)!r}, 'w').close() if n == 3 else None)",
    )
    with (site / "sitecustomize.py").open("a") as file:
        file.write(
            "if 'nbkit.jobs.supervisor' in sys.orig_argv:\n"
            "    import huggingface_hub, pathlib\n"
            "    from tests.store.test_mirror import FolderHub\n"
            f"    huggingface_hub.HfApi = lambda token: FolderHub(pathlib.Path({str(hub.root)!r}))\n"
        )
    first = train()
    assert first.status == "stopped"
    assert not (hub.root / "logs").exists()
    kept = nbkit.Run(first.folder.rename(tmp_path / "kept"))

    resumed = train()
    assert "Resuming after step 3" in notes(resumed)
    assert resumed.metrics["step"].tolist() == [1, 2, 3, 4, 5]
    assert (hub.root / "adapter" / "adapter_model.safetensors").exists()
    assert_same_weights(resumed, kept.resume(mirror_repo=None))


def test_a_public_or_occupied_repository_is_refused(hub, train, tmp_path):
    hub.private = False
    with pytest.raises(RunError, match="is public"):
        train()
    hub.private = True
    (hub.root / "model.safetensors").touch()
    with pytest.raises(RunError, match="holds other files"):
        train()
    assert not (tmp_path / "run").exists()
