import math
import random

import pytest

from nbkit.verdicts.intervals import mean, share, share_change


@pytest.mark.parametrize(
    ("wins", "count", "low", "high"), [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (29, 29, 0.8830, 1)]
)
def test_a_share_has_wilsons_interval(wins, count, low, high):
    found = share([1] * wins + [0] * (count - wins), range(count))
    assert found == pytest.approx((wins / count, low, high), abs=1e-4)


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (5, 2.776), (6, 2.571), (31, 2.042)])
def test_a_mean_has_students_interval(count, t):
    error = math.sqrt((count + 1) / 12)  # of the mean of 0, 1, ..., count - 1
    found = mean(range(count), range(count))
    assert found.high - found.value == pytest.approx(t * error, rel=1e-3)


def test_a_change_has_bonett_and_prices_interval():
    gained, lost = 7 / 32, 3 / 32  # 6 and 2 of 30 pairs, with one more of each
    reach = 1.96 * math.sqrt((gained + lost - (gained - lost) ** 2) / 32)
    found = share_change([1] * 6 + [-1] * 2 + [0] * 22, range(30))
    assert found == pytest.approx((4 / 30, gained - lost - reach, gained - lost + reach), abs=1e-4)


def test_one_prompt_bounds_nothing():
    assert mean([1.0, 2.0], "aa") == (1.5, -math.inf, math.inf)


@pytest.mark.parametrize("interval", [share, share_change, mean])
@pytest.mark.parametrize("values", [[1, 0, 1, 1, 0, 1], [1] * 6])
def test_copies_of_a_pair_add_no_certainty(interval, values):
    assert interval(values * 10, list(range(6)) * 10) == pytest.approx(interval(values, range(6)))


@pytest.mark.parametrize(("gain", "loss"), [(0.0, 0.0), (0.03, 0.0), (0.2, 0.1), (0.4, 0.4)])
def test_the_change_in_accuracy_is_covered_95_times_in_100(gain, loss):
    generator = random.Random(0)
    draws = (generator.choices([1, -1, 0], [gain, loss, 1 - gain - loss], k=30) for _ in range(1000))
    found = [share_change(draw, range(30)) for draw in draws]
    assert sum(one.low <= gain - loss <= one.high for one in found) >= 935
