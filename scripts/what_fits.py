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
from nbkit.planning.footprint import Case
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
TIED = {"tie_word_embeddings": True}
GEMMA = {**TIED, "head_dim": 256, "sliding_window": 1024, "dtype": "bfloat16"}
GEMMA_VISION = {
    "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
    "image_size": 896, "patch_size": 14, "vision_use_head": False,
}  # fmt: skip
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Qwen2.5 1.5B": ("qwen2", (151_936, 1536, 8960, 28, 12, 2), TIED),
    "Llama 3.2 3B": ("llama", (128_256, 3072, 8192, 28, 24, 8), TIED),
    "Gemma 3 4B": ("gemma3_text", (262_208, 2560, 10_240, 34, 8, 4), GEMMA),
    "Llama 3.1 8B": ("llama", (128_256, 4096, 14_336, 32, 32, 8), {}),
    "Qwen3.5 9B": ("qwen3_5_text", (248_320, 4096, 12_288, 32, 16, 4), {}),
    "Gemma 3 12B": ("gemma3_text", (262_208, 3840, 15_360, 48, 16, 8), GEMMA),
    "Qwen2.5 14B": ("qwen2", (152_064, 5120, 13_824, 48, 40, 8), {}),
    "gpt-oss-20b": ("gpt_oss", (201_088, 2880, 2880, 24, 64, 8), {"num_local_experts": 32}),
    "Mistral Small 24B": ("mistral", (131_072, 5120, 32_768, 40, 32, 8), {"head_dim": 128, "sliding_window": None}),
    "Qwen3-30B-A3B": ("qwen3_moe", (151_936, 2048, 6144, 48, 32, 4), {"head_dim": 128}),
    "Qwen2.5 32B": ("qwen2", (152_064, 5120, 27_648, 64, 40, 8), {}),
}
MACHINES = {"colab-t4": "one T4", "kaggle-t4x2": "two T4s"}
LENGTHS = (1024, 4096, 8192)
PAIRS = 8
STEP = 256  # tokens, in the search for the longest


def shape(name: str) -> Any:
    architecture, sizes, others = MODELS[name]
    text = AutoConfig.for_model(architecture, **dict(zip(SIZES, sizes, strict=True)), **others)
    if others is GEMMA:  # its vision tower is loaded too
        return AutoConfig.for_model("gemma3", text_config=text, vision_config=GEMMA_VISION, dtype="bfloat16")
    return text


def pairs(length: int) -> np.ndarray:
    """The prompt takes half of `length`, and each answer the other half."""
    return np.full((3, PAIRS), length // 2)


def cell(case: Case) -> str:
    settings = choose(case)
    if not case.fits(settings):
        return "no"
    if case.model.warnings:
        raise SystemExit(case.model.warnings[0])
    words = [settings.precision if settings.quantization == "none" else settings.quantization]
    words += [settings.strategy] * (settings.strategy != "ddp")
    if settings.recompute or settings.lean:
        counts = {"offload": settings.keeping.offloaded, "recompute": settings.recompute, "lean": settings.lean}
        words.append(next(f"{way} {count}/{settings.layers}" for way, count in counts.items() if count))
    words += ["tiles"] * settings.tiled
    return f"{', '.join(words)}: {case.footprint(settings).peak / GIB:.1f}"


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
                cells = [cell(planner.case(pairs(length), machine)) for length in LENGTHS]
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
