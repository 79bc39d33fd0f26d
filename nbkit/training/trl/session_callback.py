"""Makes one of TRL's trainers follow a Session's rules."""

import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from nbkit.model.adapters import trainable
from nbkit.system.files import remove_folder
from nbkit.training.callback import numbers
from nbkit.training.session import Session

# Trainer skips a step that overflows and halves the loss scale, from 65,536. After this many, it is below 1.
_MAX_SKIPPED_STEPS = 17


class SessionCallback(TrainerCallback):
    def __init__(self, session: Session, model: Any) -> None:
        self._session, self._model = session, model
        self._skipped = 0
        self._tokens = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.start_training()
        if args.eval_on_start:
            self._session.reporter.phase("evaluating")

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.reporter.pulse()

    on_prediction_step = on_substep_end

    def on_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        if state.global_step == self._session.first_step:
            self._session.reporter.measure(self._model, optimizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log, control.should_save = True, self._session.should_save(state.global_step)
        control.should_training_stop |= self._session.stopped

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        session, step = self._session, state.global_step
        metrics = numbers(logs)
        if "eval_loss" in metrics:
            session.log_evaluation(step, metrics)
        if "loss" not in metrics:
            return
        counted, self._tokens = self._tokens, metrics.get("num_tokens", 0)
        session.log_step(step, metrics, tokens=self._tokens - counted)
        self._skipped = 0 if math.isfinite(metrics.get("grad_norm", 0)) else self._skipped + 1
        allowed = _MAX_SKIPPED_STEPS if args.fp16 else 0
        session.check_finite(step, metrics["loss"], self._skipped <= allowed)
        if control.should_save:  # Trainer saves right after it logs
            session.open_checkpoint(12 * sum(parameter.numel() for parameter in trainable(self._model).values()))

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps:
            self._session.start_training()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        written = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        if self._session.leader:
            # With TRL's copy of the starting adapter there, Trainer would resume that one and not the trained one.
            remove_folder(written / "ref")
        self._session.commit_checkpoint(state.global_step, written)
