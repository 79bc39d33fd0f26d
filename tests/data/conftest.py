import json
from types import SimpleNamespace

import pytest

from nbkit.config import Config
from nbkit.data.tokenize.prepare import prepare_data
from nbkit.data.tokenize.prepared import load_split


@pytest.fixture
def prepare(tmp_path_factory):
    """Runs `prepare_data` for a family of `chat_models` or a tokenizer's folder, and reads back what it wrote."""
    from transformers import AutoTokenizer

    from tests.data.chat_models import save_family

    def run(family, rows, context=None, **fields):
        model = save_family(tmp_path_factory.mktemp("model"), family) if isinstance(family, str) else family
        into = tmp_path_factory.mktemp("prepared")
        config = Config(**{"model": "m", "data": rows, "eval_fraction": 0, **fields})
        report = prepare_data(config, model, model, context, into)
        tokenizer, train = AutoTokenizer.from_pretrained(into / "tokenizer"), load_split(into, "train")
        return SimpleNamespace(
            folder=into,
            report=report,
            warnings="\n".join(report.warnings),
            tokenizer=tokenizer,
            stops=tokenizer.convert_ids_to_tokens(json.loads((into / "stop_ids.json").read_text())),
            train=train,
            eval=load_split(into, "eval"),
            texts=[
                tuple(tokenizer.decode(item[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected"))
                for item in train
            ],
        )

    return run
