"""What a first try trains on."""

from pathlib import Path

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written and model-labelled: a plain answer beats a padded or a dismissive one.
DEMO_DATA = str(Path(__file__).with_name("demo.jsonl"))
