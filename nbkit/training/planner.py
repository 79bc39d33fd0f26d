"""From a config, a model's config, the data's lengths and a machine to a plan. No weights are read."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.config import Config
from nbkit.hardware.gpus import read_gpus
from nbkit.models import ModelFiles, weight_files
from nbkit.planning.choice import choose
from nbkit.planning.fixes import find_fixes
from nbkit.planning.machines import Machine
from nbkit.planning.memory import Case
from nbkit.planning.plan import PARTS, Plan
from nbkit.planning.reasons import explain, values
from nbkit.planning.settings import Settings
from nbkit.planning.workload import Workload
from nbkit.runs.folder import RunFolder
from nbkit.sizes import format_size
from nbkit.training.lengths import all_lengths
from nbkit.training.loading import read_model_config
from nbkit.training.sharding.refusals import check_shardable
from nbkit.training.tracing.skeleton import examine

_KEPT = ("engine", "strategy", "quantization", "precision")  # they shape a run's checkpoints or its result
_GUESSED = "The device's memory could not be read, so the plan assumes that it has as much as a T4."


class Planner:
    """Examines the model once. `lengths` has three rows (prompt, chosen, rejected) and a column for each pair."""

    def __init__(self, config: Config, files: ModelFiles, model_config: Any) -> None:
        self._config, self._files, self._model_config = config, files, model_config
        self._model = examine(config, model_config, files.adapter)

    def case(self, lengths: np.ndarray, machine: Machine) -> Case:
        files, size = self._files, self._model.file_bytes
        here = sum(path.stat().st_size for path in weight_files(files.model))
        return Case(
            self._config, self._model, Workload(lengths), machine,
            continues_adapter=files.adapter is not None,
            # A tenth is allowed for, since the checkpoint's size is an estimate.
            download=size - here if files.revision and here < 0.9 * size else 0,
            check_shardable=functools.partial(check_shardable, files=files),
        )  # fmt: skip

    def plan(self, lengths: np.ndarray, machine: Machine, earlier: Settings | None = None) -> Plan:
        """With `earlier`, only the token budget and the recomputation are chosen anew."""
        case = self.case(lengths, machine)
        if earlier:
            case = replace(case, config=case.config.replace(**{name: getattr(earlier, name) for name in _KEPT}))
        settings = choose(case)
        # On a CPU a failure is unlikely with room to spare, and the probe costs as much as a step.
        probe = not case.machine.is_cpu or 2 * case.footprint(settings).peak > case.machine.capacity
        settings = replace(settings, probe=probe)
        reasons = explain(case, settings)
        if earlier:
            reasons |= {name: f"{getattr(earlier, name)}: as the run had it." for name in _KEPT}
        return self._describe(case, settings, reasons, begun=earlier is not None)

    def restate(self, lengths: np.ndarray, machine: Machine, settings: Settings, old: Plan) -> Plan:
        """The plan for settings that are already decided, and may have changed since `old` was made."""
        before = values(old.settings)
        reasons = {
            name: old.reasons[name] if before[name] == value else f"{value}: as the run had it."
            for name, value in values(settings).items()
        }
        return self._describe(self.case(lengths, machine), settings, reasons, begun=True)

    def _describe(self, case: Case, settings: Settings, reasons: dict[str, str], begun: bool) -> Plan:
        machine, needed, config = case.machine, case.footprint(settings), case.config
        problems = _problems(case, settings)
        return Plan(
            settings=settings,
            device_name=machine.name,
            capacity_bytes=machine.capacity,
            parts={name: needed.parts[name] for name in PARTS if name in needed.parts},
            host_bytes=needed.host,
            host_capacity_bytes=machine.ram,
            disk_bytes=case.disk_bytes(),
            disk_capacity_bytes=machine.disk,
            download_bytes=case.download,
            reasons=reasons,
            problems=problems,
            fixes=find_fixes(case, lambda other: examine(other, self._model_config), begun) if problems else [],
            warnings=case.model.warnings + [_GUESSED] * machine.guessed,
            basis=basis(config, machine),
        )


def settings_in_fp32(folder: RunFolder) -> Settings | None:
    """The run's settings planned again in fp32, with its engine, strategy and quantization; None if it cannot fit.

    The room is that of the stored plan, since the ranks that ask are holding the memory now.
    """
    config, files = folder.config(), ModelFiles.load(folder.base_file)
    old, settings = Plan.load(folder.plan_file), Settings.load(folder.settings_file)
    machine = Machine(
        old.device_name, settings.num_processes, old.capacity_bytes, cards=len(read_gpus()), ram=old.host_capacity_bytes
    )
    planner = Planner(config, files, read_model_config(config, files))
    plan = planner.plan(all_lengths(folder.data), machine, replace(settings, precision="fp32"))
    return plan.settings if plan.fits else None


def basis(config: Config, machine: Machine) -> dict[str, Any]:
    """What may differ when a run is resumed, and calls for a new plan if it does."""
    asked = {"token_budget": config.token_budget, "recompute": config.recompute}
    return {"ranks": machine.ranks, "device": machine.name, "device_bytes": machine.size, **asked}


def _problems(case: Case, settings: Settings) -> list[str]:
    machine, needed, problems = case.machine, case.footprint(settings), []
    if needed.peak > machine.capacity:
        where = "of RAM for each rank" if machine.is_cpu else f"on each {machine.name}"
        problems.append(
            f"The run needs at least {format_size(needed.peak)} {where}, with pairs of up to {case.data.longest:,} "
            f"tokens, and {format_size(machine.capacity)} is free."
        )
    elif machine.ram is not None and needed.host > machine.ram:
        problems.append(
            f"The run needs {format_size(needed.host)} of host RAM, and {format_size(machine.ram)} is free."
        )
    for what, size, free in case.disk_shortages():
        problems.append(f"{what} {format_size(size)} of disk, and {format_size(free)} is free.")
    return problems
