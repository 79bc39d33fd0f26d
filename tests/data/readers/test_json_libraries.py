"""Why nbkit streams JSON with a reader of its own. When these fail, a library can take over."""

import io

import ijson
import pyarrow.json
import pytest

from nbkit import load_pairs

ANSWERS = {"1e3": "1e3", '"half \\ud83d"': "half \ufffd", '"a\tb"': "a\tb"}  # as written, and as meant


def line(answer):
    return f'{{"prompt": "Q", "chosen": {answer}, "rejected": "no", "score": NaN}}'.encode()


@pytest.mark.parametrize(("written", "meant"), ANSWERS.items())
def test_nbkit_reads_what_was_meant(written, meant, tmp_path):
    (tmp_path / "p.json").write_bytes(b"[" + line(written) + b"]")
    assert load_pairs(tmp_path / "p.json")[0]["chosen"][0]["content"] == meant


def test_ijson_rewrites_numbers_and_half_characters_and_refuses_what_pandas_writes():
    number, half = ijson.items(b'[1e3, "half \\ud83d."]', "item")
    assert (str(number), half[:6]) == ("1E+3", "half ?")
    with pytest.raises(ijson.JSONError):
        list(ijson.items(b"[" + line('"a"') + b"]", "item"))


def test_arrow_turns_answers_into_numbers_and_dates():
    (found,) = pyarrow.json.read_json(io.BytesIO(b'{"a": 1.50, "b": "2024-01-02"}')).to_pylist()
    assert [str(value) for value in found.values()] == ["1.5", "2024-01-02 00:00:00"]
