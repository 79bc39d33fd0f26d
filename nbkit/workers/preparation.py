"""Everything that happens once before the ranks start: tokenize, decide the settings, download the weights."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from nbkit import models
from nbkit.config import Config
from nbkit.data.prepare import prepare_data
from nbkit.data.report import DataReport
from nbkit.errors import ConfigError
from nbkit.files import staged
from nbkit.hardware.gpus import read_gpus
from nbkit.models import ModelFiles
from nbkit.planning.choice import choose
from nbkit.planning.engines import why_not_packed
from nbkit.planning.settings import Settings
from nbkit.runs import checkpoints
from nbkit.runs.events import EventWriter
from nbkit.runs.folder import RunFolder


def prepare(folder: RunFolder, events: EventWriter, ranks: int) -> None:
    config = folder.config()
    earlier = ModelFiles.load(folder.base_file) if folder.base_file.exists() else None
    files = models.locate(config, earlier)
    model_config = read_model_config(config, files)
    if not folder.data.exists():  # a resumed run keeps its tokens, and needs the source no more
        with staged(folder.data) as draft:
            tokenize(config, files, model_config, draft)

    _settle(folder, config, model_config, ranks, events)

    events.write("phase", phase="downloading" if files.revision else "loading")
    files = models.with_weights(files)
    if earlier and earlier.identity != files.identity and checkpoints.saved(folder):
        raise ConfigError(
            f"The weights of `model` or `adapter` have changed since the run in {folder.path} began. "
            "Put the earlier ones back, or train into a new `output_dir`."
        )
    files.save(folder.base_file)


def read_model_config(config: Config, files: ModelFiles) -> Any:
    model_config = AutoConfig.from_pretrained(files.model, trust_remote_code=config.trust_remote_code)
    if model_config.is_encoder_decoder:
        raise ConfigError(
            f"{files.name} is an encoder-decoder model. Choose a decoder-only one, such as Llama or Qwen."
        )
    return model_config


def tokenize(config: Config, files: ModelFiles, model_config: Any, into: Path) -> DataReport:
    context = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return prepare_data(config, files.tokenizer, files.model, context, into)


def _settle(folder: RunFolder, config: Config, model_config: Any, ranks: int, events: EventWriter) -> None:
    if folder.settings_file.exists():
        settings = Settings.load(folder.settings_file)
        if settings.num_processes == ranks:
            return
        if checkpoints.saved(folder) and (settings.engine, settings.strategy) != ("packed", "ddp"):
            raise ConfigError(
                f"This run's checkpoints belong to {settings.num_processes} ranks ({settings.engine} engine, "
                f"{settings.strategy}), not {ranks}. Resume with `num_processes={settings.num_processes}`."
            )
        kept = ("engine", "strategy", "quantization", "precision")
        config = config.replace(**{name: getattr(settings, name) for name in kept})
    settings = choose(config, model_config, read_gpus(), ranks)
    if config.engine == "auto" and (reason := why_not_packed(config)):
        events.note(f"Using the trl engine: {reason}.")
    settings.save(folder.settings_file)
