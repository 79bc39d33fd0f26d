import pytest

import nbkit
from nbkit import cli
from nbkit.redaction import redact


@pytest.mark.parametrize(
    "text",
    [
        "key 0123secret456",
        "https://host/pairs.csv?token=secret",
        "https://host/a?x=1&X-Amz-Signature=secret&y=2",
        "https://me:secret@host/repo.git",
        "{'Authorization': 'Bearer secret'}",
    ],
)
def test_a_secret_is_hidden(text, monkeypatch):
    monkeypatch.setenv("KAGGLE_KEY", "0123secret456")
    assert "secret" not in redact(text) and "[hidden]" in redact(text)


def test_a_secret_is_hidden_as_soon_as_it_is_set_or_changed(monkeypatch):
    text = "first-value second-value"
    assert redact(text) == text
    monkeypatch.setenv("LATE_TOKEN", "first-value")
    assert redact(text) == "[hidden] second-value"
    monkeypatch.setenv("LATE_TOKEN", "second-value")
    assert redact(text) == "first-value [hidden]"


def test_other_text_stays():
    text = "eos_token=<|end|> at https://host:8080/a?page=2&monkey=3 by me@host"
    assert redact(text) == text


@pytest.mark.parametrize("field", ["data", "model"])
def test_a_links_token_is_neither_shown_nor_saved(field, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"model": "a/b", "data": "c/d", field: "https://host/x?token=secret"}
    assert cli.main(["train", *(f"--{name}={value}" for name, value in given.items())]) == 1
    said = capsys.readouterr().err
    assert "is a link" in said and "secret" not in said
    assert not list(tmp_path.iterdir())


def test_a_secret_that_occurs_in_the_path_or_an_event_breaks_nothing(tiny_model, pairs_file, tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "my-project")
    monkeypatch.setenv("OTHER_SECRET", "finished")
    run = nbkit.train(model=tiny_model, data=pairs_file, max_steps=1, output_dir=tmp_path / "my-project", wait=False)
    assert (run.status, run.wait().status) == ("running", "finished")
