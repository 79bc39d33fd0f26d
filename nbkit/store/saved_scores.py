"""evaluation.json: each held-out pair's scores before and after, while the result is the one that was scored."""

import contextlib

from nbkit.model.identity import weight_digests, weight_files
from nbkit.store import integrity
from nbkit.store.folder import RunFolder
from nbkit.system.files import read_json, write_json
from nbkit.system.inventories import Warn, set_aside
from nbkit.verdicts.measures import Measures, Record

FORMAT_VERSION = 1


def save_evaluation(folder: RunFolder, records: list[Record], weights: dict[str, str], warn: Warn) -> None:
    """`weights` is `result_digests` from before the scoring."""
    with contextlib.suppress(OSError):  # a read-only run can still be scored
        file = folder.evaluation_file
        if file.exists() and not integrity.readable(file, lambda _: read_json(file)["records"]):
            warn(f"{file} is not nbkit's, or is damaged. It is now {set_aside(file).name}.")
        write_json(file, {"version": FORMAT_VERSION, "weights": weights, "records": records})


def saved_evaluation(folder: RunFolder) -> Measures | None:
    """The held-out evaluation, if one was made of the weights that the run has now."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
        saved = read_json(folder.evaluation_file)
        if saved["version"] == FORMAT_VERSION and saved["weights"] in (result_digests(folder), _times(folder)):
            return Measures("held out", saved["records"])
    return None


def result_digests(folder: RunFolder) -> dict[str, str]:
    return weight_digests({"result": folder.result()})


def _times(folder: RunFolder) -> list[int]:
    """How release 0.1 named the weights."""
    return sorted(file.stat().st_mtime_ns for file in weight_files(folder.result()))
