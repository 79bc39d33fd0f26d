"""Write the table of what fits on one and two T4s into docs/memory.md. With --check, only say whether it is current."""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig

from nbkit import Config
from nbkit.formatting import GIB
from nbkit.model.locating import ModelFiles
from nbkit.planning import machines
from nbkit.planning.choice import choose, largest
from nbkit.planning.plan import Plan
from nbkit.planning.planner import Planner

PAGE = Path(__file__).parents[1] / "docs" / "memory.md"
TABLE = re.compile(r"(?<=<!-- what fits -->\n).*(?=<!-- end -->)", re.DOTALL)

# The shapes of the published models, as numbers, since some of their configs are gated.
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "Qwen2.5 1.5B": ("qwen2", True, (151_936, 1536, 8960, 28, 12, 2)),
    "Llama 3.2 3B": ("llama", True, (128_256, 3072, 8192, 28, 24, 8)),
    "Llama 3.1 8B": ("llama", False, (128_256, 4096, 14_336, 32, 32, 8)),
    "Qwen2.5 14B": ("qwen2", False, (152_064, 5120, 13_824, 48, 40, 8)),
    "Qwen2.5 32B": ("qwen2", False, (152_064, 5120, 27_648, 64, 40, 8)),
}
MACHINES = {"colab-t4": "one T4", "kaggle-t4x2": "two T4s"}
LENGTHS = (1024, 4096, 8192)
PAIRS = 8
STEP = 256  # tokens, in the search for the longest


def shape(name: str) -> Any:
    architecture, tied, sizes = MODELS[name]
    return AutoConfig.for_model(architecture, tie_word_embeddings=tied, **dict(zip(SIZES, sizes, strict=True)))


def pairs(length: int) -> np.ndarray:
    """The prompt takes half of `length`, and each answer the other half."""
    return np.full((3, PAIRS), length // 2)


def cell(plan: Plan) -> str:
    if not plan.fits:
        return "no"
    settings = plan.settings
    recomputed = "offload" if settings.offload else f"recompute {settings.recompute}/{settings.layers}"
    words = [settings.precision if plan.quantization == "none" else plan.quantization]
    words += [plan.strategy] * (plan.strategy != "ddp") + [recomputed] * bool(settings.recompute)
    return f"{', '.join(words)}: {plan.peak_bytes / GIB:.1f}"


def table() -> str:
    heads = ["model", "machine", *(f"{length:,} tokens" for length in LENGTHS), "longest that fits"]
    rows = [heads, ["---"] * (len(heads) - 1) + ["--:"]]
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model_config = shape(name)
            model_config.save_pretrained(folder)
            planner = Planner(Config(model=name, data="pairs"), ModelFiles(name, Path(folder)), model_config)
            for hardware, label in MACHINES.items():
                machine = machines.described(hardware)
                cells = [cell(planner.plan(pairs(length), machine)) for length in LENGTHS]
                rows.append([name, label, *cells, longest(planner, machine)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def longest(planner: Planner, machine: machines.Machine) -> str:
    def fits(steps: int) -> bool:
        case = planner.case(pairs(steps * STEP), machine)
        return case.fits(choose(case))

    steps = largest(1, 512, fits)
    return f"{steps * STEP:,}" if steps else "none"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check, page = parser.parse_args().check, PAGE.read_text()
    current = TABLE.sub(table(), page)
    if check and current != page:
        print(f"The table in {PAGE} is out of date. Run this script without --check.")
        return 1
    PAGE.write_text(current)
    return 0


if __name__ == "__main__":
    sys.exit(main())
