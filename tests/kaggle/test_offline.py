"""Which wheels an offline bundle gets, from a folder that stands in for the index."""

import os
import zipfile

import pytest

from nbkit import NbkitError
from nbkit.kaggle.offline import download_missing

pytestmark = pytest.mark.full  # each download starts pip


def publish(index, name, version, *requires, tag="py3-none-any"):
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    with zipfile.ZipFile(index / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}")


def test_only_what_the_image_lacks_is_fetched_for_kaggles_python_and_never_torch(tmp_path, monkeypatch):
    index, folder = tmp_path / "index", tmp_path / "wheels"
    index.mkdir(), folder.mkdir()
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index), "PIP_CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(name, value)
    needs = ["torch>=99", "numpy>=1", "pyarrow>=21", 'old; python_version < "3.13"', 'rare; extra == "all"']
    publish(index, "trl", "1.20.0", *needs)
    for python in ("cp311", "cp313"):
        publish(index, "pyarrow", "23.0.1", tag=f"{python}-{python}-manylinux_2_28_x86_64")

    download_missing(["torch>=2.10", "transformers>=5.15", "pyarrow", "trl>=1.20"], folder)
    fetched = sorted(path.name for path in folder.iterdir())
    assert fetched == ["pyarrow-23.0.1-cp313-cp313-manylinux_2_28_x86_64.whl", "trl-1.20.0-py3-none-any.whl"]
    with pytest.raises(NbkitError, match=r"Cannot download absent for Python 3\.13"):
        download_missing(["absent"], folder)
