"""What each rank of a training run does: load the model, pick the engine, train."""

from dataclasses import replace
from typing import Any

import transformers

from nbkit.errors import ConfigError, RunError
from nbkit.runs import checkpoints
from nbkit.runs.folder import RunFolder
from nbkit.training import collectives, memory
from nbkit.training.adapters import make_trainable
from nbkit.training.arguments import build_arguments
from nbkit.training.lengths import sequence_lengths
from nbkit.training.loading import load_base
from nbkit.training.packed import loop
from nbkit.training.packed.probe import why_not_packable
from nbkit.training.reporter import Reporter, Restart
from nbkit.training.session import Session
from nbkit.training.sharding.shards import Shards
from nbkit.training.tracking import tracking


def train(folder: RunFolder, reporter: Reporter, deadline: float | None) -> str:
    """Train the prepared run in `folder`, and return "finished" or "stopped"."""
    transformers.logging.disable_progress_bar()
    reporter.phase("loading")
    session = Session(folder, reporter, deadline)
    with tracking(session):
        _train(session)
    return "stopped" if session.stopped else "finished"


def _train(session: Session) -> None:
    reporter = session.reporter
    with memory.explained_while_loading(session):
        model, shards = _load(session)
    reporter.measure(model)
    if session.files.adapter:
        reporter.note(f"Continuing the adapter in {session.files.adapter}, with its own rank and layers.")
    if session.settings.engine == "packed":
        with memory.explained_while_loading(session):  # a pass over a few tokens needs little but the weights
            _confirm_packing(session, model, shards)
    with memory.leaner_restart(session):
        if session.settings.engine == "packed":
            loop.train(session, model, shards)
        else:
            from nbkit.training import trl_engine  # TRL takes seconds to import

            trl_engine.train(session, model)


def _load(session: Session) -> tuple[Any, Shards | None]:
    config, settings, files = session.config, session.settings, session.files
    if settings.strategy == "ddp":
        return make_trainable(load_base(config, settings, files, collectives.device()), config, files.adapter), None
    from nbkit.training.sharding.loading import load_sharded

    # These are for the optimiser alone. The loop makes the schedule, once it knows the number of steps.
    arguments = build_arguments(transformers.TrainingArguments, config, session.folder, steps=1)
    shards = load_sharded(config, settings, files, arguments)
    return shards.model, shards


def _confirm_packing(session: Session, model: Any, shards: Shards | None) -> None:
    session.reporter.phase("probing")
    settings = session.settings
    found = why_not_packable(model, settings, int(sequence_lengths(session.folder.data).max()), shards)
    reason = next(filter(None, collectives.gather(found)), None)
    if not reason:
        if getattr(model.config.get_text_config(), "router_aux_loss_coef", 0):
            session.reporter.note("The experts' balancing loss is not added. For TRL's handling, set `engine=\"trl\"`.")
        if shards:
            shards.discard_gradients()
        return
    config = session.config
    if checkpoints.saved(session.folder):
        raise RunError(
            f"This run's checkpoints belong to the packed engine, and here the model cannot be packed: {reason}. "
            "Resume it with the machine and the packages that it began on."
        )
    if config.engine == "packed":
        raise ConfigError(f'This model cannot be packed exactly: {reason}. Use `engine="auto"`.')
    if config.strategy in ("fsdp", "zero3") or config.recompute == "offload":
        raise ConfigError(
            f"This model cannot be packed ({reason}), and only the packed engine shards or offloads. "
            'Leave `strategy` and `recompute` at "auto".'
        )
    raise Restart(f"Starting again on the trl engine: {reason}.", replace(settings, engine="trl"))
