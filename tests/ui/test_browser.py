"""Chromium against a real JupyterLab, on today's ipywidgets and on Colab's."""

import re

import pytest

from nbkit import Run
from tests.ui.lab import WIDGETS_7, Lab, chromium
from tests.ui.scripted import MARKUP

pytestmark = pytest.mark.full

SCRIPTED = """
import pytest, tempfile, time
from dataclasses import replace
import nbkit
from tests import fake_nvml
from tests.ui.scripted import MARKUP, ScriptedRun, data_report
driver = fake_nvml.install(pytest.MonkeyPatch())
run = ScriptedRun(tempfile.mkdtemp(dir="."), cards=fake_nvml.UUIDS)
run.report(replace(data_report(MARKUP), source=MARKUP))
run.print(0, MARKUP + "\\n")
run.begin(100)
run.train(30)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module", params=["8", "7"], ids=["ipywidgets 8", "ipywidgets 7.7.1"])
def server(request, tmp_path_factory):
    legacy = request.param == "7"
    assert not legacy or WIDGETS_7.is_dir(), f"{WIDGETS_7.name} is missing. Run `make test-full`."
    with Lab(tmp_path_factory.mktemp("lab"), WIDGETS_7 if legacy else None) as lab:
        lab.versions = r"^7\.7\.1 6\.17\." if legacy else r"^8\."
        yield lab


@pytest.fixture
def lab(server):
    yield server
    server.close_notebooks()


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    return expect


def unfold(output, title):
    output.locator(f'summary:visible:has(b:text-is("{title}"))').last.click()


def test_the_form_starts_two_ranks_follows_them_and_stops_them(lab, browser, expect, tiny_model, pairs_file):
    (lab.work / "pairs.jsonl").write_bytes(pairs_file.read_bytes())
    folder = lab.work / "trained"
    notebook = lab.open(
        browser,
        # As on Colab, where nbkit uses no thread: every update seen below comes from the page's clock.
        "import os; os.environ['COLAB_RELEASE_TAG'] = 'test'\nimport nbkit\nform = nbkit.form()\nform",
        "import ipykernel, ipywidgets\nprint(ipywidgets.__version__, ipykernel.__version__, form.run.status)",
    )
    output = notebook.run(0)
    output.get_by_label("Model", exact=True).fill(str(tiny_model))
    output.locator(".nbk-found-data select").select_option(label="pairs.jsonl")
    output.get_by_role("button", name="DPO").click()
    for section in ("Training", "Hardware", "Saving", "Show as code"):
        unfold(output, section)
    output.get_by_label("max_steps").fill("many")
    expect(output.get_by_role("alert")).to_contain_text("max_steps should be")
    for name, value in {"max_steps": 100_000, "num_processes": 2, "output_dir": folder}.items():
        output.get_by_label(name).fill(str(value))
    expect(output.locator(".nbk-code")).to_contain_text(re.compile(r'method="dpo".*num_processes=2.*trained', re.S))

    try:
        output.get_by_role("button", name="Start").dblclick()
        for rank in (0, 1):
            row = output.locator(".nbk-device", has_text=f"Rank {rank}")
            expect(row).to_contain_text(re.compile(r"training.*\d [MG]iB of RAM"))
        loss = output.locator(".nbk-progress .nbk-figures > div", has_text="Loss")
        expect(loss).to_contain_text(re.compile(r"\d"))
        expect(loss).not_to_have_text(loss.text_content())
        timeline = row.locator("polyline")
        expect(timeline).not_to_have_attribute("points", timeline.get_attribute("points"))
        expect(output.locator(".nbk-chart")).to_have_count(4)
        output.get_by_role("button", name="Stop").click()
        expect(output.locator(".nbk-facts").first).to_contain_text("Stopped after")
    finally:
        if folder.exists():
            Run(folder).stop()

    expect(notebook.run(1)).to_have_text(re.compile(f"{lab.versions}.* stopped"))
    assert (folder / "adapter/adapter_config.json").exists()
    assert (folder / "events/supervisor.jsonl").read_text().count('"kind": "start"') == 1
    assert "Stopped after" in "".join(notebook.saved_outputs(0)[-1]["data"]["text/plain"])


def test_a_blocking_panel_is_live_and_leaves_a_summary_when_interrupted(lab, browser, expect):
    loop = """
from nbkit.ui.follow import open_view
view = open_view(run.job())
try:
    while True:
        driver.cards[1].used += 2**23
        view.refresh()
        time.sleep(0.2)
except KeyboardInterrupt:
    run.end("stopped")
    view.close()
"""
    notebook = lab.open(browser, SCRIPTED + loop, dark=True)
    output = notebook.run(0)
    used = output.locator(".nbk-device", has_text="GPU 1").locator(".nbk-heading")
    expect(used).not_to_have_text(used.text_content())
    for section in ("Data", "Log"):
        unfold(output, section)
    expect(used).not_to_have_text(used.text_content())
    expect(output.locator(".nbk-log")).to_have_text(f"[rank 0] {MARKUP}")
    expect(output.locator(".nbk-log")).to_be_visible()  # redraws have not folded it
    assert output.locator(".nbk").evaluate("card => card.scrollWidth <= card.offsetWidth && card.offsetWidth <= 800")

    notebook.command("notebook:interrupt-kernel")
    expect(output).to_contain_text("Stopped after 30 of 100 steps")
    expect(output.locator("pre mark").first).to_contain_text(MARKUP)
    assert notebook.page.evaluate("!window.attacked && !document.querySelector('#injected')")
    expect(output.locator(".nbk")).to_have_count(1)
    assert {kind for saved in notebook.saved_outputs(0) for kind in saved["data"]} == {"text/html", "text/plain"}


def test_file_names_stay_text_and_a_cell_run_again_closes_its_widgets(lab, browser, expect):
    name = f"{MARKUP.replace('/', '')}.csv"
    (lab.work / name).write_text("prompt,chosen,rejected\na,b,c\n")
    count = (
        "import gc, ipywidgets\nprint(sum(isinstance(o, ipywidgets.Widget) and bool(o.comm) for o in gc.get_objects()))"
    )
    notebook = lab.open(browser, "import nbkit\ndisplay(nbkit.form(), nbkit.monitor())", count, count, count)
    counts = []
    for cell in (1, 2, 3):
        output = notebook.run(0)
        counts.append(notebook.run(cell).locator("pre").text_content())
    assert len(set(counts)) == 1

    output.locator(".nbk-found-data select").select_option(index=1)
    expect(output.get_by_label("Data", exact=True)).to_have_value(name)
    expect(output.locator(".nbk-timeline")).to_contain_text(re.compile(r"last ([3-9]|\d\d)s"))  # the monitor ticks
    assert notebook.page.evaluate("!window.attacked && !document.querySelector('#injected')")
