"""Generated answers and a user's function that scores them: pairs to train on, and a win rate."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from nbkit.config import Config
from nbkit.data.example import Example
from nbkit.data.formats.messages import message
from nbkit.data.formats.winners import best_and_worst
from nbkit.data.pairs import Pairs, load_pairs
from nbkit.data.row_log import Dropped, RowLog
from nbkit.errors import ConfigError, DataError
from nbkit.inference.generation import SIDES, Answer, Sampling, ask
from nbkit.inference.prompts import as_given, read_prompts
from nbkit.jobs.opening import warn
from nbkit.jobs.tasks import Wait
from nbkit.store.folder import RunFolder
from nbkit.verdicts import intervals
from nbkit.verdicts.intervals import Estimate

Score = Callable[[Any, str], float]  # of a prompt and an answer; higher is better


def check_function(name: str, score: Any) -> None:
    if not callable(score):
        raise ConfigError(f"`{name}` should be a function of a prompt and an answer, not {score!r:.60}.")


def make_pairs(
    subject: RunFolder | Config, prompts: Any, score: Score, samples: int, sampling: Sampling, wait: Wait
) -> Pairs:
    check_function("score", score)
    if type(samples) is not int or samples < 2:
        raise ConfigError(f"`samples` should be a whole number from 2, not {samples!r}.")
    if not sampling.temperature:
        raise ConfigError("At a `temperature` of 0 every sample is the same. Set it above 0.")
    asked, sides = read_prompts(prompts), SIDES[1:] if isinstance(subject, RunFolder) else SIDES[:1]
    drawn = ask(subject, [prompt for prompt in asked for _ in range(samples)], sampling, sides, wait)
    rows, kept, log = [], [], RowLog()
    for place, prompt in enumerate(asked):
        own = {answer.text: answer for (answer,) in drawn[place * samples : (place + 1) * samples] if answer.text}
        answers = list(own.values())
        scores = [_scored(score, as_given(prompt.prompt), answer, prompt.row) for answer in answers]
        try:
            best, worst = (answers[at] for at in best_and_worst(dict(enumerate(scores))))
        except Dropped:  # a lone answer was given every time, which is a tie too
            log.drop("tie" if answers else "empty answer", prompt.row)
            continue
        if not best.stopped:
            log.flag(
                "the chosen answer was cut off, and would teach stopping there. Raise `max_new_tokens`.", prompt.row
            )
        turns = {"chosen": [message("assistant", best.text)], "rejected": [message("assistant", worst.text)]}
        rows.append({"prompt": prompt.prompt, **turns, **({"tools": list(prompt.tools)} if prompt.tools else {})})
        kept.append(prompt.row)
    if not rows:
        raise DataError(
            f"All {samples} answers tied for each of the {len(asked):,} prompts. Make `score` finer, or raise "
            "`samples` or `temperature`. The answers are kept."
        )
    pairs = load_pairs(rows)
    pairs.rows, pairs.layout = [kept[row - 1] for row in pairs.rows], f"best against worst of {samples} samples"
    pairs.dropped |= {drop.reason: drop.total for drop in log.drops()}
    pairs.dropped_rows |= log.dropped
    pairs.warnings += log.warnings()
    return pairs


def win_rate(
    folder: RunFolder,
    prompts: Sequence[Example[Any]],
    shown: Sequence[Any],
    judge: Score,
    sampling: Sampling,
    wait: Wait,
) -> Estimate:
    """How often the tuned model's answer scores above the base's. A tie counts half. The judge is given `shown`."""
    wins = []
    for prompt, given, answers in zip(prompts, shown, ask(folder, prompts, sampling, SIDES, wait), strict=True):
        base, tuned = (_scored(judge, given, answer, prompt.row) for answer in answers)
        wins.append(0.5 if base == tuned else float(tuned > base))
    return intervals.share(wins, range(len(wins)))


def _scored(score: Score, prompt: Any, answer: Answer, number: int) -> float:
    try:
        value = score(prompt, answer.text)
    except BaseException:
        warn(f"Scoring ended at prompt {number}. The answers are kept, so the same call will not write them again.")
        raise
    value = value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise DataError(f"The score for prompt {number} is {value!r:.60}. Return a number. The answers are kept.")
    return float(value)
