import pytest

from tests import fake_nvml
from tests.ui.scripted import ScriptedRun


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """The form offers what the working folder holds."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def driver(monkeypatch):
    return fake_nvml.install(monkeypatch)


@pytest.fixture
def scripted(tmp_path):
    runs = []

    def start(**options):
        runs.append(ScriptedRun(tmp_path / f"run-{len(runs)}", **options))
        return runs[-1]

    yield start
    for run in runs:
        run.vanish()
