"""`nbkit.doctor()`: whether this machine can train, as a report that is safe to paste into a bug report."""

import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from nbkit.defaults import DEMO_MODEL
from nbkit.errors import NbkitError
from nbkit.hardware.gpus import read_gpus
from nbkit.hardware.host import read_host
from nbkit.hardware.platforms import current_platform
from nbkit.hardware.secrets import hub_token, redact
from nbkit.runs import calls
from nbkit.sizes import GIB, format_size
from nbkit.version import VERSION

Verdict = Literal["ok", "warn", "FAIL"]
Finding = tuple[Verdict, str]

_LOW_DISK = 5 * GIB


@dataclass(frozen=True, repr=False)
class Checkup:
    findings: dict[str, Finding]

    @property
    def ok(self) -> bool:
        return all(verdict != "FAIL" for verdict, _ in self.findings.values())

    def __str__(self) -> str:
        return "\n".join(_line(name, finding) for name, finding in self.findings.items())

    def __repr__(self) -> str:
        return "<nbkit.doctor: ready to train>" if self.ok else "<nbkit.doctor: see FAIL above>"


def check_up() -> Checkup:
    """Print each finding as it comes, since the launch takes a while."""
    checks: dict[str, Callable[[], Finding]] = {
        "Platform": _platform,
        "Packages": _packages,
        "Devices": _devices,
        "Host": _host,
        "Hub": _hub,
        "Launch": _launch,
    }
    findings = {}
    for name, check in checks.items():
        verdict, text = check()
        findings[name] = verdict, redact(text).replace(str(Path.home()), "~")
        print(_line(name, findings[name]), flush=True)
    return Checkup(findings)


def _line(name: str, finding: Finding) -> str:
    return f"{finding[0]:<5}{name:<10}" + finding[1].replace("\n", "\n" + " " * 15)


def _platform() -> Finding:
    return "ok", f"{current_platform()}, {platform.platform()}, Python {platform.python_version()}, nbkit {VERSION}"


def _packages() -> Finding:
    try:
        requirements = [Requirement(line) for line in metadata.requires("nbkit-tune") or []]
    except metadata.PackageNotFoundError:
        return "warn", "nbkit is imported from a folder and not installed, so its requirements are unknown."
    found, wrong = [], []
    for requirement in (requirement for requirement in requirements if not requirement.marker):
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            wrong.append(f"{requirement.name} is missing. Install {requirement}.")
            continue
        found.append(f"{requirement.name} {version}")
        if not requirement.specifier.contains(version, prereleases=True):
            wrong.append(f"{requirement.name} {version} does not suit. Install {requirement}.")
    rows = [", ".join(found[start : start + 4]) for start in range(0, len(found), 4)]
    return "FAIL" if wrong else "ok", "\n".join(wrong + rows)


def _devices() -> Finding:
    gpus = read_gpus()
    if not gpus:
        return (
            "warn",
            "No NVIDIA GPU is visible, so runs use the CPU. On Kaggle or Colab, choose a GPU in the settings.",
        )
    lines = []
    for index, gpu in enumerate(gpus):
        capability = ".".join(map(str, gpu.capability)) if gpu.capability else "unknown"
        lines.append(
            f"GPU {index}: {gpu.name}, capability {capability}, {_size(gpu.used)} of {_size(gpu.total)} in use"
        )
    return "ok", "\n".join(lines)


def _host() -> Finding:
    host = read_host(Path.cwd())
    text = (
        f"{os.cpu_count()} cores, {_size(host.ram_used)} of {_size(host.ram_total)} RAM in use, "
        f"{_size(host.disk_free)} of disk free in the working folder"
    )
    return "warn" if (host.disk_free or 0) < _LOW_DISK else "ok", text


def _size(size: int | None) -> str:
    return "unknown" if size is None else format_size(size)


def _hub() -> Finding:
    import huggingface_hub

    token = (
        "a token is set" if hub_token() or huggingface_hub.get_token() else "no token is set, so gated models are out"
    )
    try:
        huggingface_hub.model_info(DEMO_MODEL, timeout=10, token=False)
    except Exception as error:  # the HTTP client has its own errors, and all mean the same here
        return "warn", f"Not reachable ({type(error).__name__}). Only local and cached models will work; {token}."
    return "ok", f"Reachable; {token}."


def _launch() -> Finding:
    ranks, started = len(read_gpus()) or 2, time.monotonic()
    try:
        job = calls.start_call(_in_rank, (), ranks)
        try:
            job.wait()
        finally:
            job.kill()
        if error := job.error():
            raise error
    except NbkitError as error:
        return "FAIL", str(error)
    results = calls.values(job.folder)
    if {total for total, _ in results} != {ranks * (ranks + 1) / 2}:
        return "FAIL", f"The all-reduce gave wrong sums: {results}. Try NCCL_P2P_DISABLE=1, or `num_processes=1`."
    summary = f"{ranks} of {ranks} ranks imported the libraries and agreed on an all-reduce ({results[0][1]})"
    return "ok", "\n".join([f"{summary} in {time.monotonic() - started:.0f}s.", *(n.text for n in job.progress.notes)])


def _in_rank() -> tuple[float, str]:
    from nbkit.workers.selftest import self_test

    return self_test()
