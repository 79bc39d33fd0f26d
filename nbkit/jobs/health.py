"""Warnings about a run that works but will disappoint."""

import math
import time
from statistics import fmean

from nbkit.formatting import format_duration
from nbkit.store.events import Row
from nbkit.store.progress import Progress

_WINDOW = 10  # steps; one alone is mostly noise


def warnings(progress: Progress) -> dict[str, str]:
    """What is wrong now, by a name that stays the same, so that each is said once."""
    found = {"time": _out_of_time(progress)}
    if len(progress.steps) >= _WINDOW:
        found |= {"frozen": _frozen(progress.steps), "stuck": _stuck(progress.steps)}
        found["collapse"] = _collapsing(progress.steps)
    return {name: text for name, text in found.items() if text}


def _out_of_time(progress: Progress) -> str | None:
    needed = progress.seconds_left
    if not progress.deadline or not needed or len(progress.steps) < 3:
        return None
    left = max(progress.deadline - time.time(), 0)
    if needed <= left:
        return None
    return (
        f"At this pace the run needs {format_duration(needed)} more, and the time budget has {format_duration(left)} "
        "left. It will save and stop in time, and can be resumed; to finish in one go, lower `max_samples` or `epochs`."
    )


def _frozen(steps: list[Row]) -> str | None:
    if any(row.get("grad_norm") != 0 and row.get("learning_rate") != 0 for row in steps[-_WINDOW:]):
        return None
    return (
        f"No weight has moved for {_WINDOW} steps: the gradient or the learning rate is zero. "
        "Check `learning_rate`, `target_modules` and the scheduler."
    )


def _stuck(steps: list[Row]) -> str | None:
    if len(steps) < 3 * _WINDOW or any(not abs(row["loss"] - math.log(2)) < 0.003 for row in steps[-_WINDOW:]):
        return None
    return (
        f"The loss is still 0.693 after {len(steps)} steps, so the model has not left its reference. "
        "Raise `learning_rate`; LoRA needs about 5e-5."
    )


def _collapsing(steps: list[Row]) -> str | None:
    first, last = steps[:_WINDOW], steps[-_WINDOW:]
    if len(steps) < 2 * _WINDOW or any("logps/chosen" not in row for row in first + last):
        return None
    before, now = (fmean(row["logps/chosen"] for row in rows) for rows in (first, last))
    # Longer answers lower DPO's sums too, but only a real fall also lowers the reward.
    reward_before, reward_now = (fmean(row.get("rewards/chosen", 0) for row in rows) for rows in (first, last))
    if not (now < 2 * before and reward_now < reward_before):
        return None
    return (
        f"The chosen answers' log-probability has fallen from {before:.3g} to {now:.3g}: the model is unlearning both "
        "answers. Lower `learning_rate`, or for DPO raise `beta` or set `sft_weight`."
    )
