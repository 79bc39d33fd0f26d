"""Photograph a real run for the README and docs/notebook.md, and print a caption that names the hardware.

    python -m scripts.screenshot

It needs the `browser` extra and Chromium, downloads a 135M model, and takes some minutes on a CPU.
"""

import os
import re
import tempfile
from pathlib import Path

from playwright.sync_api import Locator, expect

import nbkit
from nbkit.samples import DEMO_DATA, DEMO_MODEL
from nbkit.system.gpus import read_gpus
from tests.ui.lab import ROOT, Lab, chromium

IMAGES = ROOT / "docs" / "images"
PATIENCE = 30 * 60 * 1000  # milliseconds
STEPS, SHOWN_AT = 24, 20


def photograph(card: Locator, name: str) -> None:
    card.page.mouse.move(0, 0)
    card.screenshot(path=IMAGES / f"{name}.png")


def main() -> None:
    gpus = read_gpus()
    ranks = len(gpus) or 2
    cell = f"""import nbkit
nbkit.form(nbkit.Config(
    model={DEMO_MODEL!r}, data="demo.jsonl", num_processes={ranks}, max_steps={STEPS}, batch_size=4,
    learning_rate=5e-4, eval_fraction=0.125, trainer_args={{"eval_steps": 6}}, output_dir="run",
))"""
    IMAGES.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, Lab(Path(scratch)) as lab, chromium() as browser:
        (lab.work / "demo.jsonl").write_bytes(Path(DEMO_DATA).read_bytes())
        notebook = lab.open(browser, cell, scale=2)
        card = notebook.run(0).locator(".nbk").first
        expect(card).to_contain_text("Fits on", timeout=PATIENCE)
        photograph(card, "form")
        try:
            card.get_by_role("button", name="Start").click()
            late = "|".join(str(step) for step in range(SHOWN_AT, STEPS))
            expect(card).to_contain_text(re.compile(f"Step({late}) of {STEPS}"), timeout=PATIENCE)
            expect(card.locator(".nbk-chart")).to_have_count(4)
            photograph(card, "panel")
        finally:
            if (lab.work / "run").exists():
                nbkit.Run(lab.work / "run").stop()
    hardware = f"{ranks} x {gpus[0].name}" if gpus else f"two CPU ranks of a {os.cpu_count()}-core machine with no GPU"
    print(f"Caption: ORPO on {DEMO_MODEL} and nbkit's demo pairs, on {hardware}.")


if __name__ == "__main__":
    main()
