"""`make_pairs`, and a judge's win rate."""

import pytest

import nbkit
from nbkit.inference import generation_worker
from tests import tiny

pytestmark = pytest.mark.usefixtures("inline")

PROMPTS = ["tea?", "a tie", "red sun or oak?"]


def ascii_letters(prompt, answer):
    return 0 if prompt == "a tie" else sum(map(ord, filter(str.isascii, answer)))


@pytest.fixture
def written(monkeypatch, tmp_path):
    """The size of each batch that is generated."""
    monkeypatch.setenv("NBKIT_CACHE", str(tmp_path))
    sizes, generate = [], generation_worker._generate

    def counting(model, batch, *options):
        sizes.append(len(batch))
        return generate(model, batch, *options)

    monkeypatch.setattr(generation_worker, "_generate", counting)
    return sizes


@pytest.mark.parametrize("name", [None, "dpo"])
def test_the_best_sample_meets_the_worst_and_ties_are_counted(runs, tiny_model, name):
    seen = {prompt: [] for prompt in PROMPTS}

    def score(prompt, answer):
        seen[prompt].append(ascii_letters(prompt, answer))
        return seen[prompt][-1]

    pairs = nbkit.make_pairs(runs[name] if name else tiny_model, PROMPTS, score, samples=5, max_new_tokens=8)
    assert (pairs.rows, pairs.dropped, pairs.dropped_rows) == ([1, 3], {"tie": 1}, {"tie": [2]})
    for pair, prompt in zip(pairs, PROMPTS[::2], strict=True):
        found = [ascii_letters(prompt, pair[side][0]["content"]) for side in ("chosen", "rejected")]
        assert (pair["prompt"][0]["content"], len(seen[prompt])) == (prompt, 5)
        assert found == [max(seen[prompt]), min(seen[prompt])]
    assert "the chosen answer was cut off" in repr(pairs)


def test_samples_survive_an_error_in_the_score(tiny_model, written, capsys):
    with pytest.raises(ZeroDivisionError):
        nbkit.make_pairs(tiny_model, PROMPTS, lambda *_: 1 / 0, max_new_tokens=4)
    assert "The answers are kept" in capsys.readouterr().err
    assert len(nbkit.make_pairs(tiny_model, PROMPTS, ascii_letters, max_new_tokens=4)) == 2
    assert written == [12]


def test_samples_survive_an_interrupt_and_belong_to_their_weights_and_options(runs, written, monkeypatch):
    def interrupt(phase):
        if "4 of 12" in phase:
            raise KeyboardInterrupt

    monkeypatch.setattr(generation_worker, "_BATCH", 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generation_worker, "say", interrupt)
        nbkit.make_pairs(runs["dpo"], PROMPTS, ascii_letters, max_new_tokens=4)
    for name, seed, total in (("dpo", 0, 12), ("dpo", 1, 24), ("sft", 1, 36)):
        nbkit.make_pairs(runs[name], PROMPTS, ascii_letters, max_new_tokens=4, seed=seed)
        assert sum(written) == total


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": 3}, "should be a function"),
        ({"score": lambda *_: None}, "The score for prompt 1 is None"),
        ({"score": lambda *_: 1}, "tied for each of the 3 prompts"),
        ({"samples": 1}, "`samples` should be"),
        ({"temperature": 0}, "every sample is the same"),
        ({"lora_r": 8}, "no use for `lora_r`"),
    ],
)
def test_bad_input_is_refused(tiny_model, options, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        nbkit.make_pairs(tiny_model, PROMPTS, **{"score": ascii_letters, "max_new_tokens": 2} | options)


@pytest.mark.parametrize("data", ["held out", "pairs", "prompts"])
def test_the_win_rate_is_that_of_the_generated_answers(runs, data):
    run = runs["dpo"]
    prompts = list(run.evaluate().pairs["prompt"]) if data == "held out" else [pair["prompt"] for pair in tiny.pairs(5)]
    given, asked = {"held out": None, "pairs": tiny.pairs(5) * 2, "prompts": prompts}[data], set()
    found = run.evaluate(
        given, judge=lambda prompt, answer: asked.add(prompt) or ascii_letters("", answer), max_new_tokens=6
    )
    scores = [[ascii_letters("", side.text) for side in one[1:]] for one in run.generate(prompts, max_new_tokens=6)]
    wins = sum((tuned > base) + (tuned == base) / 2 for base, tuned in scores)
    assert (found.win_rate.value, asked) == (pytest.approx(wins / len(prompts)), set(prompts))
    assert (found.margin is None) == (data == "prompts")
    assert "the judge prefers" in repr(found) and "judge prefers" in found._repr_html_()
