"""From a merged model to a GGUF file and its Modelfile."""

import subprocess
import sys
from pathlib import Path

from nbkit.data.report import DataReport
from nbkit.errors import RunError
from nbkit.export.llama_cpp import Conversion
from nbkit.export.modelfile import GGUF_FILE, modelfile
from nbkit.inference.before_after import say
from nbkit.store.folder import RunFolder
from nbkit.system.files import read_json
from nbkit.training.records import result_chat

_LEFT_OUT = {
    "tools": "The Modelfile's template has no tool calls. `llama-server --jinja` uses the whole one, in the GGUF file.",
    "images": "The GGUF file has no vision tower. Training left it as it was, so use the base model's mmproj file.",
}


def convert(folder: RunFolder, merged: Path, draft: Path, conversion: Conversion) -> list[str]:
    """Returns warnings."""
    chat = result_chat(folder)
    chat.stop_ids = read_json(merged / "generation_config.json")["eos_token_id"]
    (draft / "Modelfile").write_text(modelfile(chat), encoding="utf-8")
    say("converting to GGUF")
    quantizer, name = conversion.quantizer, Path(folder.config().model).name
    first, kind = (merged / GGUF_FILE, "f16") if quantizer else (draft / GGUF_FILE, conversion.quantization)
    _run(sys.executable, conversion.converter, merged, "--outfile", first, "--outtype", kind, f"--model-name={name}")
    if quantizer:
        say(f"quantising to {conversion.quantization}")
        _run(quantizer, first, draft / GGUF_FILE, conversion.quantization)
    holding = DataReport.load(folder.report_file).holding
    return [warning for what, warning in _LEFT_OUT.items() if holding.get(what)]


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RunError(
            f"llama.cpp could not write this model:\n\n{done.stderr[-1500:].strip()}\n\n"
            "If it does not know the architecture or the tokenizer, name a newer llama.cpp with `llama_cpp=`."
        )
