"""The trackers in `report_to`. A worker has no terminal, so none may ask to log in."""

import contextlib
import netrc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState
from transformers.integrations import (
    INTEGRATION_TO_CALLBACK,
    get_available_reporting_integrations,
    get_reporting_integration_callbacks,
)
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback

from nbkit.errors import ConfigError
from nbkit.training import collectives
from nbkit.training.arguments import in_steps
from nbkit.training.session import Session

_PACKAGES = {"comet_ml": "comet-ml", "azure_ml": "azureml-sdk", "flyte": "flytekit"}

# For each hosted tracker: the variables that say it is set up, its files of keys, and what takes it offline.
_LOGINS = {
    "wandb": (("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_MODE"), (), {"WANDB_MODE": "offline"}),
    "comet_ml": (("COMET_API_KEY", "COMET_START_ONLINE"), (".comet.config",), {"COMET_START_ONLINE": "0"}),
    "swanlab": (("SWANLAB_API_KEY", "SWANLAB_MODE"), (".swanlab/.netrc",), {"SWANLAB_MODE": "offline"}),
}


@contextlib.contextmanager
def tracking(session: Session) -> Iterator[None]:
    names = installed_trackers(session.config.trainer_args.get("report_to"))
    folder = session.folder.path
    # One folder for all of a run's attempts. By default, an evaluation before training is logged to the working folder.
    homes = {"tensorboard": ("TENSORBOARD_LOGGING_DIR", folder / "tensorboard"), "wandb": ("WANDB_DIR", folder)}
    settings = {variable: str(path) for name, (variable, path) in homes.items() if name in names}
    settings = {variable: value for variable, value in settings.items() if variable not in os.environ}
    for name in filter(_lacks_login, names):
        variables, _, offline = _LOGINS[name]
        settings |= offline
        later = f" `wandb sync {os.environ.get('WANDB_DIR', folder)}/wandb/offline-*` uploads it." * (name == "wandb")
        session.reporter.note(
            f"{name} has no key, so it logs offline.{later} To log online, set {variables[0]} first.", "warning"
        )
    os.environ.update(settings)
    try:
        yield
    finally:
        # wandb would flush when the interpreter exits, which a rank skips.
        if "wandb" in names and getattr(sys.modules.get("wandb"), "run", None):
            sys.modules["wandb"].finish(exit_code=int(sys.exc_info()[0] is not None))
        for variable in settings:
            os.environ.pop(variable, None)


def installed_trackers(wanted: Any) -> list[str]:
    """The trackers' names, checked before the model is loaded."""
    names = wanted if isinstance(wanted, list) else [wanted]
    if names in ([], [None], ["none"]):
        return []
    available = get_available_reporting_integrations()
    if names == ["all"]:
        return list(available)
    for name in names:
        if not isinstance(name, str) or name not in INTEGRATION_TO_CALLBACK:
            raise ConfigError(f"`report_to` names {name!r}. Choose from {', '.join(INTEGRATION_TO_CALLBACK)}.")
        if name not in available:
            fix = f"Run `pip install {_PACKAGES.get(name, name)}`, or remove it from `trainer_args`."
            raise ConfigError(f"`report_to` names {name}, which is not installed. {fix}")
    return names


def _lacks_login(name: str) -> bool:
    if name not in _LOGINS:
        return False
    variables, files, _ = _LOGINS[name]
    # Asking for the online mode does not make a key appear.
    if any(os.environ.get(variable, "") not in ("", "online", "cloud", "1") for variable in variables):
        return False
    return not any((Path.home() / file).is_file() for file in files) and not (name == "wandb" and _wandb_in_netrc())


def _wandb_in_netrc() -> bool:
    """Where `wandb login` keeps its key."""
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").rpartition("://")[2].strip("/")
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class Trackers:
    """Sends the loop's metrics through transformers' own callbacks."""

    def __init__(self, arguments: Any, model: Any) -> None:
        callbacks = get_reporting_integration_callbacks(arguments.report_to) if collectives.rank() == 0 else []
        self._handler = CallbackHandler([DefaultFlowCallback, *callbacks], model, None, None, None)
        self._state = TrainerState(max_steps=arguments.max_steps)
        self._context = (arguments, self._state, TrainerControl())
        self._handler.on_init_end(*self._context)
        self._handler.on_train_begin(*self._context)

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        arguments = self._context[0]
        every = in_steps(arguments.logging_steps, arguments.max_steps) if arguments.logging_strategy != "no" else 0
        if (every and step % every == 0) or (step == 1 and arguments.logging_first_step):
            self.log(step, metrics)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._state.global_step = step
        self._handler.on_log(*self._context, logs=dict(metrics))

    def close(self) -> None:
        self._handler.on_train_end(*self._context)
