"""Finding models. The Hub's refusals come from a server of our own, on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nbkit import Config, ConfigError, RunError
from nbkit.model import locating


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub():
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def error_for(name, tmp_path, **environment):
    """In a new process, because huggingface_hub reads its environment once."""
    code = f"import nbkit.model.locating as m; m.locate(m.Config(model={name!r}, data='d'))"
    environment = os.environ | {"HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"} | environment
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("name", "environment", "message"),
    [
        ("owner/gated", {}, "RunError: owner/gated is gated. Accept its terms"),
        ("owner/mispelt", {}, "RunError: owner/mispelt is neither a folder nor on the Hub"),
        ("owner/model", {"HF_HUB_OFFLINE": "1"}, "RunError: The Hub cannot be reached"),
    ],
    ids=["gated", "misspelt", "offline"],
)
def test_hub_refusals(name, environment, message, hub, tmp_path):
    assert message in error_for(name, tmp_path, HF_ENDPOINT=hub, **environment)


def test_no_internet(tmp_path):
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        closed = f"http://127.0.0.1:{server.server_port}"
    assert "Turn the internet on" in error_for("owner/model", tmp_path, HF_ENDPOINT=closed)


def test_folders_that_are_no_model(tmp_path):
    with pytest.raises(RunError, match="There is no folder"):
        locating.locate(Config(model=tmp_path / "missing", data="d"))
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        locating.locate(Config(model=tmp_path, data="d"))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match="has no safetensors"):
        locating.with_weights(locating.locate(Config(model=tmp_path, data="d")))


def test_an_adapter_finds_its_base_and_brings_its_tokenizer(tiny_model, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tiny_model)}))
    (tmp_path / "adapter_model.safetensors").touch()
    files = locating.locate(Config(model=tmp_path, data="d"))
    assert (files.model, files.adapter, files.tokenizer) == (tiny_model, tmp_path, tiny_model)
    (tmp_path / "tokenizer_config.json").touch()
    assert files.tokenizer == tmp_path
