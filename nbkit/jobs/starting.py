"""From a config to a running job. The same config never overwrites its run: it continues or returns it."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbkit.config import MANAGED_TRAINER_ARGS, Config, settings_with
from nbkit.data.readers import sources
from nbkit.data.readers.paths import check_source
from nbkit.errors import ConfigError, RunError, field_error
from nbkit.formatting import parse_duration
from nbkit.jobs.job import Job
from nbkit.jobs.spawning import claim_devices, spawn
from nbkit.store import checkpoints, mirror
from nbkit.store.event_log import EventWriter
from nbkit.store.folder import RunFolder
from nbkit.system import platforms
from nbkit.system.files import copy_files, staged
from nbkit.system.gpus import Gpu

_FREE_TRAINER_ARGS = ("report_to", "run_name", "project", "eval_steps")
_EXPORT_SECONDS = 30 * 60  # of a Kaggle session, left for whatever follows training


class Share(NamedTuple):
    """What a sweep gives one of its runs, in place of what its config alone would take."""

    ranks: int
    cores: int
    deadline: float | None


def open_folder(config: Config) -> RunFolder:
    """The run folder for `config`: a new one, or the one that holds the same run."""
    _check_trainer_args(config)
    with tempfile.TemporaryDirectory(prefix="nbkit-") as scratch:
        own_data = None if isinstance(config.data, str) else sources.store(config.data, Path(scratch))
        config = _with_absolute_paths(config.replace(data=own_data or config.data))
        check_source(config.data)
        fingerprint = sources.fingerprint(config.data)
        folder = RunFolder(config.output_dir or _default_folder(config, fingerprint))
        _check_usable(folder)
        if config.mirror_repo:
            mirror.connect(config.mirror_repo, folder)
        if folder.exists() and _has_work(folder):
            _check_same_run(folder, config, fingerprint)
            change_settings(folder, config)
        else:
            _create(folder, config, fingerprint, own_data and own_data.relative_to(scratch), Path(scratch))
    return folder


def relaunch(folder: RunFolder, gpus: Sequence[Gpu] | None = None, share: Share | None = None) -> Job:
    """Start a supervisor for `folder`, unless its run is going on or has finished. `gpus` narrows its cards."""
    job = Job(folder)
    if job.poll() in ("running", "finished"):
        return job
    config = folder.config()
    ranks, cores, ends = share or (config.num_processes, None, deadline(config))
    job = spawn(folder, *claim_devices(ranks, gpus), ends, cores=cores)
    if not config.mirror_repo and (warning := platforms.why_temporary(folder.path)):
        EventWriter(folder, "kernel", job.progress.attempt).note(warning, "warning")
    return job


def reopen(folder: RunFolder, changes: dict[str, Any]) -> RunFolder:
    """The folder in which to resume with `changes`: a copy, if they name another `output_dir`."""
    config = folder.config().replace(**changes)
    _check_same_run(folder, config, sources.fingerprint(config.data) if "data" in changes else None)
    target = RunFolder(config.output_dir or folder.path)
    _check_usable(target)
    if target.path != folder.path and not target.exists():
        _copy(folder, target)
    elif target.header()["created"] != folder.header()["created"]:
        raise ConfigError(f"{target.path} holds another run. Choose a new `output_dir`.")
    if config.mirror_repo:
        mirror.connect(config.mirror_repo, target)
    change_settings(target, config)
    return target


def change_settings(folder: RunFolder, config: Config) -> None:
    if Job(folder).poll() not in ("running", "finished"):
        changes = {name: getattr(config, name) for name in (*settings_with("free"), "trainer_args")}
        folder.config().replace(**changes).save(folder.config_file)


def deadline(config: Config) -> float | None:
    if config.time_budget is not None:
        return time.time() + parse_duration(config.time_budget)
    end = platforms.session_end()
    return end and end - _EXPORT_SECONDS


def _check_trainer_args(config: Config) -> None:
    for name, field in MANAGED_TRAINER_ARGS.items():
        if name in config.trainer_args:
            problem = f"cannot set {name}, which nbkit manages. Use `{field}`."
            raise field_error("trainer_args", problem)


def _with_absolute_paths(config: Config) -> Config:
    """So that the stored config means the same from any working folder."""
    values = {name: getattr(config, name) for name in settings_with("path")}
    paths = {name: os.path.expanduser(value) for name, value in values.items() if value}  # noqa: PTH111
    # Unlike Path.exists, this takes any text, such as a template.
    return config.replace(**{name: Path(path).resolve() for name, path in paths.items() if os.path.exists(path)})  # noqa: PTH110


def _essence(config: Config) -> dict[str, Any]:
    """The settings that decide the result. The data is compared by content instead."""
    fields = {name: value for name, value in config if name not in (*settings_with("free"), "data")}
    fields["trainer_args"] = {k: v for k, v in config.trainer_args.items() if k not in _FREE_TRAINER_ARGS}
    return fields


def _default_folder(config: Config, fingerprint: str) -> Path:
    # Defaults are left out, so that a field added in a later release does not move existing runs.
    essence = {name: value for name, value in _essence(config).items() if value != Config.model_fields[name].default}
    digest = hashlib.sha256(json.dumps([essence, fingerprint], sort_keys=True).encode()).hexdigest()
    model = re.sub(r"[^\w.-]+", "-", Path(config.model).name)
    return Path("nbkit-runs") / f"{config.method}-{model}-{digest[:8]}"


def _check_usable(folder: RunFolder) -> None:
    path = folder.path
    existing = next(parent for parent in (path, *path.parents) if parent.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        if folder.exists() and Job(folder).poll() == "finished":
            return
        fix = 'nbkit.Run(folder).resume(output_dir="...")' if folder.exists() else "another `output_dir`"
        raise RunError(f"Cannot write to {path}: {existing} is read-only or not a folder. Use {fix}.")
    if existing == path and not folder.exists() and any(path.iterdir()):
        raise ConfigError(f"{path} has files in it and is not a run. Choose a new or empty `output_dir`.")


def _has_work(folder: RunFolder) -> bool:
    return bool(Job(folder).poll() in ("running", "finished") or checkpoints.saved(folder) or folder.has_result())


def _check_same_run(folder: RunFolder, config: Config, fingerprint: str | None) -> None:
    old, new = _essence(folder.config()), _essence(config)
    changes = [f"`{name}` was {old[name]!r:.80} and is now {new[name]!r:.80}" for name in new if old[name] != new[name]]
    if fingerprint and fingerprint != folder.header()["data_fingerprint"]:
        changes.append("`data` has other content")
    if changes:
        raise ConfigError(
            f"{folder.path} holds a run with other settings: {'; '.join(changes)}. "
            "Change them back to continue it, or train into a new `output_dir`."
        )


def _create(folder: RunFolder, config: Config, fingerprint: str, own_data: Path | None, stored: Path) -> None:
    """Also starts afresh in a folder whose run saved nothing, as after a misspelt model."""
    if not folder.exists():
        with staged(folder.path) as draft:  # a half-made folder would look like somebody else's files
            config.save(RunFolder(draft).config_file)
            RunFolder(draft).create("train", data_fingerprint=None)
    shutil.rmtree(folder.data, ignore_errors=True)
    for file in (folder.settings_file, folder.base_file, folder.plan_file):
        file.unlink(missing_ok=True)
    if own_data:
        with staged(folder.source) as draft:
            copy_files(stored.iterdir(), draft)
        config = config.replace(data=folder.source / own_data)
    config.replace(output_dir=folder.path).save(folder.config_file)
    data = Path(config.data)
    inside = str(data.relative_to(folder.path)) if data.is_relative_to(folder.path) else None
    folder.create("train", data_fingerprint=fingerprint, own_data=inside)


def _copy(source: RunFolder, target: RunFolder) -> None:
    if Job(source).poll() == "running":
        raise RunError(f"The run in {source.path} is still going. Stop it before you resume it elsewhere.")
    with staged(target.path) as draft:
        copy_files(source.path.iterdir(), draft)
        (draft / "logs").mkdir(exist_ok=True)
