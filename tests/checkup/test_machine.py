from importlib import metadata

import pytest

from nbkit.checkup import machine
from nbkit.checkup.findings import safe_to_paste
from nbkit.cli import main
from tests import faults

TOKEN = "hf_" + "s3cret" * 6
INDISCREET = """
    def connect(*args, **options):
        raise OSError(f"{os.environ['HF_TOKEN']} in {os.environ['HOME']}")
    torch.distributed.init_process_group = connect
"""


@pytest.fixture
def no_hub(monkeypatch):
    def unreachable(*args, **options):
        raise ConnectionError

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.model_info", unreachable)


@pytest.mark.full
def test_the_doctor_launches(no_hub, capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "2 of 2 ranks imported the libraries and agreed on an all-reduce (gloo)" in report
    assert "Not reachable" in report and "a token is set" in report


@pytest.mark.full
def test_a_failure_is_shown_without_its_secrets_or_the_home_folder(no_hub, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NBKIT_CACHE", str(tmp_path / "cache"))
    faults.inject(monkeypatch, tmp_path / "fault", INDISCREET)
    # The ranks' events are cleaned when they are written. This text meets only the report's own cleaning.
    monkeypatch.setattr("platform.platform", lambda: f"Linux-{TOKEN}")
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "FAIL Launch" in report and "[hidden] in ~" in report and "Linux-[hidden]" in report
    assert "s3cret" not in report and str(tmp_path) not in report


def test_a_home_at_the_root_leaves_paths_readable(monkeypatch):
    monkeypatch.setenv("HOME", "/")
    assert safe_to_paste("/usr/lib") == "/usr/lib"


def test_a_package_that_is_too_old_is_named(monkeypatch):
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.1.0" if name == "peft" else installed(name))
    verdict, text = machine.packages()
    assert verdict == "FAIL" and text.startswith("peft 0.1.0 does not suit. Install peft>=")
