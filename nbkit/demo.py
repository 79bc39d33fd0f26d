"""A short real run that shows an installation working."""

import tempfile
from pathlib import Path

from nbkit.api import train
from nbkit.config import Config
from nbkit.run import Run
from nbkit.samples import DEMO_DATA, DEMO_MODEL
from nbkit.system.gpus import read_gpus

_QUESTIONS = ["What is the capital of Spain?", "How many legs does a dog have?"]


def demo(output_dir: str | None = None) -> Run:
    """ORPO on two ranks, or on one if there is exactly one GPU, and then answers to questions that it has not seen."""
    if output_dir is None:  # a new folder each time, or a second demo would only return the first
        Path("nbkit-runs").mkdir(exist_ok=True)
        output_dir = tempfile.mkdtemp(prefix="demo-", dir="nbkit-runs")
    ranks = 1 if len(read_gpus()) == 1 else 2
    config = Config(model=DEMO_MODEL, data=DEMO_DATA, epochs=2, eval_fraction=0.25)
    run = train(config, num_processes=ranks, output_dir=output_dir)
    print(run.generate(_QUESTIONS, max_new_tokens=32))
    return run
