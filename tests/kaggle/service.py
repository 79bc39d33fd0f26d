"""What Kaggle does with a bundle, as far as it is documented."""

import json
import shutil
import zipfile


def attach(bundle, inputs, layout="long", unpack=True):
    """Mount the bundle's dataset under `inputs`: subfolders are skipped, and a zip becomes a folder."""
    reference = json.loads((bundle / "dataset" / "dataset-metadata.json").read_bytes())["id"]
    place = inputs / "datasets" / reference if layout == "long" else inputs / reference.split("/")[1]
    place.mkdir(parents=True)
    for path in (bundle / "dataset").iterdir():
        if path.suffix == ".zip" and unpack:
            with zipfile.ZipFile(path) as archive:
                archive.extractall(place / path.stem)
        elif path.is_file() and path.name != "dataset-metadata.json":
            shutil.copy(path, place)
    return place


def settings_of(bundle):
    """What the notebook's parameters cell evaluates to."""
    cells = json.loads((bundle / "train.ipynb").read_bytes())["cells"]
    variables = {}
    exec("".join(cells[1]["source"]), {"__builtins__": {}}, variables)
    return variables["SETTINGS"]


def nearly_out_of_time(folder):
    """Variables under which a rank finds a budget of an hour all but spent, and so stops after its first step."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_LATE_CLOCK)
    return {"PYTHONPATH": str(folder)}


_LATE_CLOCK = """
import os, time

real = time.time
time.time = lambda: real() + 3599 * ("RANK" in os.environ)
"""
