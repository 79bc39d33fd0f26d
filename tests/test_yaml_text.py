import pytest

from nbkit import Config, ConfigError
from nbkit.yaml_text import read_yaml, write_yaml


def load(text, tmp_path):
    (tmp_path / "config.yaml").write_text(f"model: m\ndata: d\n{text}\n")
    return Config.load(tmp_path / "config.yaml")


def test_numbers_are_read_as_people_mean_them(tmp_path):
    config = load("trainer_args: {weight_decay: 1e-2, a: 1.E3, b: 010, c: 1_000, d: 1:30, e: 2020-01-01}", tmp_path)
    assert config.trainer_args == {"weight_decay": 0.01, "a": 1000, "b": 10, "c": 1000, "d": "1:30", "e": "2020-01-01"}


def test_yes_and_no_are_switches(tmp_path):
    assert load("trainer_args: {a: no, b: Yes, c: 'no'}", tmp_path).trainer_args == {"a": False, "b": True, "c": "no"}


@pytest.mark.parametrize(("written", "asked"), [("11:30", "11h 30m"), ("1:30:15", "1h 30m 15s")])
def test_a_clock_time_is_no_budget(written, asked, tmp_path):
    with pytest.raises(ConfigError, match=f'`time_budget` is {written}.*"{asked}"'):
        load(f"time_budget: {written}", tmp_path)


def test_text_that_looks_like_something_else_comes_back_as_text(tmp_path):
    values = ["1e5", "1234e56", "no", "089", "11:30", "", "null", "0x1f", 1e-8, 10, True, None]
    assert read_yaml(write_yaml(values)) == values
    (config := Config(model="m", data="d", output_dir="1e5")).save(tmp_path / "saved.yaml")
    assert Config.load(tmp_path / "saved.yaml") == config


def test_aliases_work_within_the_limit(tmp_path):
    assert load("trainer_args: {a: &one {x: 1}, b: {<<: *one, y: 2}}", tmp_path).trainer_args["b"] == {"x": 1, "y": 2}
