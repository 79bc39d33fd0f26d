"""What a first try trains on."""

from pathlib import Path

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written and model-labelled: a pirate's answer beats the plain one, which any model prefers at first.
# Half of the plain ones are the longer, so that length is no clue.
DEMO_DATA = str(Path(__file__).with_name("demo.jsonl"))
