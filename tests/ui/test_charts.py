import math
import re
from xml.etree import ElementTree

import pytest

from nbkit.store.curves import Series
from nbkit.store.events import Step
from nbkit.ui.draw.axes import Axes, ticks
from nbkit.ui.draw.charts import charts
from nbkit.ui.panel.run_reader import RunReader
from tests.ui.reading import Page


def drawn(run):
    reader = RunReader(run.job())
    return charts(reader.snapshot(), reader.series.update(reader.job.progress))


def test_thinning_keeps_the_mean_a_spike_and_a_nan(scripted):
    run = scripted()
    job, series = run.job(), Series()
    for steps, loss in [(700, 1.0), (1, 50.0), (333, 1.0), (1, math.nan), (965, 1.0)]:
        run.train(steps, loss=loss)
        job.poll()
        points = series.update(job.progress)["loss"]
    assert points == Series().update(job.progress)["loss"]
    assert 60 < len(points) <= 120
    assert sum(point.total for point in points) == 1998 + 50
    assert [point.high for point in points if point.high > 1] == [50]
    assert [point.step for point in points if point.broken] == [1056]  # the 32 steps that hold step 1035


def test_going_back_to_a_checkpoint_forgets_later_steps(scripted):
    run = scripted()
    job, series = run.job(), Series()
    run.train(10, loss=9.0)
    job.poll()
    series.update(job.progress)
    run.begin(20, step=4)
    run.train(7, loss=1.0)
    job.poll()
    assert [point.mean for point in series.update(job.progress)["loss"]] == [9.0] * 4 + [1.0] * 7


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(0.69, 0.71, [0.69, 0.7, 0.71]), (-310, -120, [-400, -300, -200, -100]), (0, 0, [-1, -0.5, 0, 0.5, 1])],
)
def test_axes_have_round_ticks_that_cover_the_values(low, high, expected):
    levels = ticks(low, high)
    assert levels[0] <= low + 1e-9 and high - 1e-9 <= levels[-1]
    assert set(expected) <= {round(level, 9) for level in levels}


@pytest.mark.parametrize(
    ("low", "high", "lowest", "highest"),
    [
        (0.69291, 0.693147, "0.6929", "0.69315"),
        (-0.0021, 0, "−0.002", "0"),
        (0, 4e-5, "0", "4e−5"),
        (1.01e-4, 1.05e-4, "1.01e−4", "1.05e−4"),
    ],
)
def test_an_axis_has_distinct_labels_in_one_notation_and_room_for_them(low, high, lowest, highest):
    chart = ElementTree.fromstring(Axes(128, 10, low, high, is_share=False).svg("Loss", "", as_image=False))
    labels = {text.text: float(text.get("x")) for text in chart.iterfind(".//{*}text[@text-anchor='end']")}
    first, *_, last = labels
    assert (first, last) == (lowest, highest)
    assert len({"e" in label for label in labels if label != "0"}) == 1
    assert all(end >= 7 * len(label) for label, end in labels.items())


@pytest.mark.parametrize(
    "losses", [[1.0], [math.nan], [1.0, math.inf, -math.inf, 2.0], [1e308, -1e308], [1e-300, 2e-300], [0.6931] * 3]
)
def test_any_values_draw_a_well_formed_chart(scripted, losses):
    run = scripted()
    for loss in losses:
        run.train(loss=loss)
    run.evaluate(eval_loss=losses[0])
    chart = ElementTree.fromstring(re.search("<svg.*?</svg>", drawn(run))[0])
    shapes = " ".join(str(element.attrib) for element in chart.iter())
    assert "nan" not in shapes and "inf" not in shapes
    assert ("not finite" in drawn(run)) == (not all(map(math.isfinite, losses)))


def test_a_method_gets_the_charts_that_it_has_metrics_for(scripted):
    preference, supervised = scripted(), scripted()
    preference.train(3)
    supervised.ranks[0].write(Step(metrics={"step": 1, "elapsed": 1, "loss": 2.5}))
    for title in ("Loss", "Reward margin", "Accuracy", "Log-probability", "chosen", "rejected", "step 0", "100%"):
        assert title in Page(drawn(preference)).text
    assert drawn(supervised).count("<svg") == 1
    assert "train 2.500" in Page(drawn(supervised)).text
