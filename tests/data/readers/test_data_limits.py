"""Input beyond the limits is refused, and input within them is read, under caps on memory and processor time."""

import gzip
import json
import subprocess
import sys
import zipfile

import pytest

from nbkit.data.readers.cells import MAX_COLUMNS
from tests.data.chat_models import save_family
from tests.data.samples import csv_text, grid, jsonl_text, row, write

# The cap is on what the process has written to, since libraries reserve far more than they use.
CAPPED = """
import json, os, resource, sys, threading, time
import psutil
from nbkit.errors import DataError

def watch():
    while psutil.Process().memory_info().rss < {megabytes} << 20:
        time.sleep(0.02)
    os._exit(3)

threading.Thread(target=watch, daemon=True).start()
resource.setrlimit(resource.RLIMIT_CPU, ({seconds}, {seconds}))
"""
READ = """
from nbkit.data.formats.reader import ExampleReader
for path in sys.argv[1:]:
    try:
        print(json.dumps(sum(1 for _ in ExampleReader(path, None, None, None, "pairs"))))
    except DataError as error:
        print(json.dumps(str(error)))
"""
PREPARE = """
from pathlib import Path
from nbkit.config import Config
from nbkit.data.tokenize.prepare import prepare_data
data, model, into = map(Path, sys.argv[1:])
report = prepare_data(Config(model="m", data=data, max_length=512), model, model, None, into)
print(json.dumps([report.cut_count, report.percentiles["max"]]))
"""


def capped(program, *args, megabytes, seconds):
    command = [sys.executable, "-c", CAPPED.format(megabytes=megabytes, seconds=seconds) + program, *map(str, args)]
    return list(map(json.loads, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()))


def wide(columns):
    return row(**{f"c{number}": "1" for number in range(columns - 3)})


def test_files_that_unpack_too_far_or_are_too_wide(tmp_path):
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b"\n" * 10_000_000) * 400)
    with zipfile.ZipFile(write(tmp_path / "bomb.xlsx", [row()]), "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/worksheets/sheet2.xml", b" " * 40_000_000)
    (tmp_path / "growing.jsonl").write_text(jsonl_text(row(**{f"c{number}": 1}) for number in range(50_000)))
    (tmp_path / "repeats.csv").write_text(csv_text([[*cells, *["1"] * (MAX_COLUMNS - 3)] for cells in grid([row()])]))
    expected = dict.fromkeys(("bomb.jsonl.gz", "bomb.xlsx"), "unpacks to over 200 times its size")
    expected |= {"growing.jsonl": "more than 10,000 columns", "repeats.csv": "1"}
    for kind in ("csv", "jsonl"):
        expected[write(tmp_path / f"wide.{kind}", [wide(60_000)]).name] = "more than 10,000 columns"
        expected[write(tmp_path / f"fits.{kind}", [wide(MAX_COLUMNS)] * 2).name] = "2"
    results = capped(READ, *(tmp_path / name for name in expected), megabytes=400, seconds=20)
    for result, text in zip(results, expected.values(), strict=True):
        assert text in result if isinstance(result, str) else text == str(result)


@pytest.mark.full
def test_a_row_of_four_million_characters_is_cut_in_little_memory(tmp_path):
    text = " ".join(map(str, range(10**6, 15 * 10**5)))
    data, model = write(tmp_path / "p.jsonl", [row(text)]), save_family(tmp_path / "model", "mistral")
    assert capped(PREPARE, data, model, tmp_path / "out", megabytes=1500, seconds=120) == [[1, len(text) + 22]]
