"""A download that hangs, from a Hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import nbkit
from tests import faults
from tests.ranks import notes

COMMIT = "a" * 40


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """Serves the tiny model. The first request for its weights gets half of them, and then silence."""
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    hung, over = threading.Event(), threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            if "/resolve/" in self.path:
                body = files[name]
            elif "/tree/" in self.path:
                body = [{"type": "file", "path": key, "size": len(files[key]), "oid": tag(files[key])} for key in files]
            else:
                body = {"id": "owner/tiny", "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(200)
            for header, value in {"X-Repo-Commit": COMMIT, "ETag": tag(body), "Content-Length": len(body)}.items():
                self.send_header(header, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            if self.path.endswith(".safetensors") and not hung.is_set():
                hung.set()
                self.wfile.write(body[: len(body) // 2])
                over.wait()
            else:
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    def tag(body):
        return hashlib.sha1(body).hexdigest()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3600")  # as good as none, which is what Xet has
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HUB_DISABLE_XET", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        yield
        over.set()
        server.shutdown()


@pytest.mark.full
def test_a_hung_download_is_tried_again_without_xet(hub, pairs_file, tmp_path, monkeypatch):
    monkeypatch.setenv("NBKIT_STALL_SECONDS", "4")
    seen = tmp_path / "seen"  # only the second try gets as far as a rank
    faults.inject(
        monkeypatch, tmp_path / "site", f"open({str(seen)!r}, 'w').write(os.getenv('HF_HUB_DISABLE_XET', ''))"
    )
    run = nbkit.train(model="owner/tiny", data=pairs_file, max_steps=1, output_dir=tmp_path / "run")
    assert "The download hung" in notes(run)
    assert seen.read_text() == "1"
    assert run.status == "finished"
    assert not list((tmp_path / "hub").rglob("*.incomplete"))
