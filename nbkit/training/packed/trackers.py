"""Sending the packed loop's metrics to the trackers in `report_to`, through transformers' own callbacks."""

from typing import Any

from transformers import TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback

from nbkit.training import collectives


class Trackers:
    def __init__(self, arguments: Any, model: Any) -> None:
        callbacks = get_reporting_integration_callbacks(arguments.report_to) if collectives.rank() == 0 else []
        self._handler = CallbackHandler([DefaultFlowCallback, *callbacks], model, None, None, None)
        self._state = TrainerState(max_steps=arguments.max_steps)
        self._context = (arguments, self._state, TrainerControl())
        self._handler.on_init_end(*self._context)
        self._handler.on_train_begin(*self._context)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._state.global_step = step
        self._handler.on_log(*self._context, logs=dict(metrics))

    def close(self) -> None:
        self._handler.on_train_end(*self._context)
