"""A short real run that shows an installation working."""

import tempfile
from pathlib import Path

from nbkit.api import train
from nbkit.config import Config
from nbkit.run import Run
from nbkit.samples import DEMO_DATA, DEMO_MODEL
from nbkit.system.gpus import read_gpus


def demo(output_dir: str | None = None) -> Run:
    """DPO on two ranks, or on one if there is exactly one GPU."""
    if output_dir is None:  # a new folder each time, or a second demo would only return the first
        Path("nbkit-runs").mkdir(exist_ok=True)
        output_dir = tempfile.mkdtemp(prefix="demo-", dir="nbkit-runs")
    ranks = 1 if len(read_gpus()) == 1 else 2
    config = Config(model=DEMO_MODEL, data=DEMO_DATA, method="dpo", epochs=2, eval_fraction=0.25)
    return train(config, num_processes=ranks, output_dir=output_dir)
