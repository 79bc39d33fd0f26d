"""The checks that need no ranks."""

import os
import platform
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from nbkit.checkup.findings import Finding
from nbkit.formatting import GIB, format_size, share
from nbkit.samples import DEMO_MODEL
from nbkit.system.gpus import read_gpus
from nbkit.system.host import read_host
from nbkit.system.platforms import current_platform
from nbkit.system.secrets import hub_token
from nbkit.version import VERSION

_LOW_DISK = 5 * GIB


def platform_and_python() -> Finding:
    return "ok", f"{current_platform()}, {platform.platform()}, Python {platform.python_version()}, nbkit {VERSION}"


def packages() -> Finding:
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


def devices() -> Finding:
    gpus = read_gpus()
    if not gpus:
        return (
            "warn",
            "No NVIDIA GPU is visible, so runs use the CPU. On Kaggle or Colab, choose a GPU in the settings.",
        )
    lines = []
    for index, gpu in enumerate(gpus):
        capability = ".".join(map(str, gpu.capability)) if gpu.capability else "unknown"
        lines.append(f"GPU {index}: {gpu.name}, capability {capability}, {share(gpu.used, gpu.total)} in use")
    return "ok", "\n".join(lines)


def host() -> Finding:
    reading = read_host(Path.cwd())
    text = (
        f"{os.cpu_count()} cores, {format_size(reading.ram_used)} of {format_size(reading.ram_total)} RAM in use, "
        f"{format_size(reading.disk_free)} of disk free in the working folder"
    )
    return "warn" if (reading.disk_free or 0) < _LOW_DISK else "ok", text


def hub() -> Finding:
    import huggingface_hub

    token = (
        "a token is set" if hub_token() or huggingface_hub.get_token() else "no token is set, so gated models are out"
    )
    try:
        huggingface_hub.model_info(DEMO_MODEL, timeout=10, token=False)
    except Exception as error:  # the HTTP client has its own errors, and all mean the same here
        return "warn", f"Not reachable ({type(error).__name__}). Only local and cached models will work; {token}."
    return "ok", f"Reachable; {token}."
