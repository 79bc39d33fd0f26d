"""What each rank of a training run does: load the model, pick the engine, train."""

from dataclasses import replace
from typing import Any

import transformers

from nbkit.errors import ConfigError
from nbkit.runs.folder import RunFolder
from nbkit.training import collectives, memory
from nbkit.training.adapters import make_trainable
from nbkit.training.lengths import sequence_lengths
from nbkit.training.loading import load_base
from nbkit.training.packed import loop
from nbkit.training.packed.probe import why_not_packable
from nbkit.training.session import Session
from nbkit.workers.reporter import Reporter


def train(folder: RunFolder, reporter: Reporter, deadline: float | None) -> str:
    """Train the prepared run in `folder`, and return "finished" or "stopped"."""
    transformers.logging.disable_progress_bar()
    reporter.phase("loading")
    session = Session(folder, reporter, deadline)
    with memory.explained_while_loading():
        model = load_base(session.config, session.settings, session.files, collectives.device())
        model = make_trainable(model, session.config, session.files.adapter)
    reporter.measure(model)
    if session.files.adapter:
        reporter.note(f"Continuing the adapter in {session.files.adapter}, with its own rank and layers.")
    if session.settings.engine == "packed":
        _confirm_packing(session, model)
    with memory.leaner_restart(session):
        if session.settings.engine == "packed":
            loop.train(session, model)
        else:
            from nbkit.training import trl_engine  # TRL takes seconds to import

            trl_engine.train(session, model)
    return "stopped" if session.stopped else "finished"


def _confirm_packing(session: Session, model: Any) -> None:
    session.reporter.phase("probing")
    settings = session.settings
    found = why_not_packable(model, settings, int(sequence_lengths(session.folder.data).max()))
    reason = next(filter(None, collectives.gather(found)), None)
    if not reason:
        return
    if session.config.engine == "packed":
        raise ConfigError(f'This model cannot be packed exactly: {reason}. Use `engine="auto"`.')
    if settings.strategy != "ddp":
        raise ConfigError(f"This model cannot be packed ({reason}), and only the packed engine shards. Use ddp.")
    session.reporter.note(f"Using the trl engine: {reason}.")
    session.change_settings(replace(settings, engine="trl", offload=False))
