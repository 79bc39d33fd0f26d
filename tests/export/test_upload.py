"""`push_to_hub` against a stand-in for the Hub's client. Nothing here reaches a network."""

import fnmatch
import inspect
import json
from types import SimpleNamespace

import huggingface_hub
import pytest

import nbkit
from nbkit.system.files import cache_dir

TOKEN = "hf_" + "x" * 34


@pytest.fixture
def hub(monkeypatch, inline):
    real = huggingface_hub.HfApi

    class Hub:
        repos = {}  # noqa: RUF012
        failure = None

        def __init__(self, token):
            assert token == TOKEN

        def create_repo(self, repo_id, **options):
            inspect.signature(real.create_repo).bind(self, repo_id, **options)
            huggingface_hub.utils.validate_repo_id(repo_id)
            name = repo_id if "/" in repo_id else f"me/{repo_id}"
            self.repos.setdefault(name, SimpleNamespace(private=options["private"], files={}))
            return huggingface_hub.RepoUrl(f"https://huggingface.co/{name}", "https://huggingface.co")

        def repo_info(self, repo_id):
            return self.repos[repo_id]

        def list_repo_files(self, repo_id):
            return [".gitattributes", *self.repos[repo_id].files]

        def upload_folder(self, **options):
            inspect.signature(real.upload_folder).bind(self, **options)
            if self.failure:
                raise self.failure
            files = self.repos[options["repo_id"]].files
            for pattern in options["delete_patterns"]:
                for name in fnmatch.filter(files, pattern):
                    del files[name]
            files |= {path.name: path.read_bytes() for path in options["folder_path"].iterdir()}

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return Hub


def test_an_upload_is_private_and_is_the_export(hub, runs, tmp_path):
    assert runs["dpo"].push_to_hub("tuned") == "https://huggingface.co/me/tuned"
    assert hub.repos["me/tuned"].private is True
    exported = runs["dpo"].export(tmp_path / "tuned")
    assert hub.repos["me/tuned"].files == {path.name: path.read_bytes() for path in exported.iterdir()}
    assert not list(cache_dir("uploads").iterdir())


def test_an_uploaded_adapter_names_no_local_path(hub, runs, tiny_model):
    with pytest.warns(UserWarning, match="`base=`"):
        runs["dpo"].push_to_hub("me/a", "adapter", private=False)
    assert hub.repos["me/a"].private is False
    assert not any(str(tiny_model.parent).encode() in content for content in hub.repos["me/a"].files.values())
    runs["dpo"].push_to_hub("me/b", "adapter", base="owner/model")
    assert json.loads(hub.repos["me/b"].files["adapter_config.json"])["base_model_name_or_path"] == "owner/model"


@pytest.mark.parametrize(
    ("private", "files", "options", "message"),
    [
        (False, {}, {}, "is public.*private=False"),
        (True, {}, {"private": False}, "is private"),
        (True, {"model.safetensors": b"old"}, {}, "overwrite=True"),
        (True, {"run.json": b"{}"}, {"overwrite": True}, "mirror"),
    ],
)
def test_an_existing_repository_is_not_used_by_accident(hub, runs, private, files, options, message):
    hub.repos["me/old"] = SimpleNamespace(private=private, files=dict(files))
    with pytest.raises(nbkit.ConfigError, match=message):
        runs["dpo"].push_to_hub("me/old", **options)
    assert hub.repos["me/old"].files == files


def test_overwriting_removes_the_weights_of_the_other_format(hub, runs):
    runs["dpo"].push_to_hub("me/a", "adapter", base="owner/model")
    hub.repos["me/a"].files["notes.txt"] = b"mine"
    runs["dpo"].push_to_hub("me/a", overwrite=True)
    assert {"notes.txt", "model.safetensors"} <= hub.repos["me/a"].files.keys()
    assert not fnmatch.filter(hub.repos["me/a"].files, "adapter*")


def test_failures_say_what_to_do_without_the_token(hub, runs, monkeypatch):
    with pytest.raises(nbkit.ConfigError, match="owner/name"):
        runs["dpo"].push_to_hub("a/b/c")
    hub.failure = OSError(f"403 for {TOKEN}")
    hub.failure.response = SimpleNamespace(status_code=403)
    with pytest.raises(nbkit.RunError, match=r"(?s)403 for \[hidden\].*write access") as raised:
        runs["dpo"].push_to_hub("me/a")
    assert TOKEN not in str(raised.value)
    monkeypatch.setattr("nbkit.export.upload.hub_token", lambda: None)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
    with pytest.raises(nbkit.RunError, match="needs a Hub token"):
        runs["dpo"].push_to_hub("me/b")
