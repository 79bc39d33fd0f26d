"""From a config, a model's config, the data's lengths and a machine to a plan. No weights are read."""

from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.config import Config
from nbkit.formatting import format_size
from nbkit.model.locating import ModelFiles, weight_files
from nbkit.planning.anatomy import Anatomy
from nbkit.planning.choice import choose
from nbkit.planning.fixes import find_fixes
from nbkit.planning.footprint import Case
from nbkit.planning.machines import Machine
from nbkit.planning.plan import PARTS, Plan
from nbkit.planning.reasons import explain, values
from nbkit.planning.tracing.examine import examine
from nbkit.planning.workload import Workload
from nbkit.settings import KEPT, Settings

_GUESSED = "The device's memory could not be read, so the plan assumes that it has as much as a T4."


class Planner:
    """Examines the model once. `lengths` has three rows (prompt, chosen, rejected) and a column for each pair."""

    def __init__(self, config: Config, files: ModelFiles, model_config: Any) -> None:
        self._config, self._files, self._model_config = config, files, model_config
        self._model = examine(config, model_config, files.adapter)

    def case(self, lengths: np.ndarray, machine: Machine) -> Case:
        files, size = self._files, self._model.file_bytes
        here = sum(path.stat().st_size for path in weight_files(files.model)) if machine.is_this_one else 0
        # A tenth is allowed for, since the checkpoint's size is an estimate.
        download = size - here if files.revision and here < 0.9 * size else 0
        return Case(self._config, self._model, Workload(lengths), machine, files, download)

    def plan(self, lengths: np.ndarray, machine: Machine, earlier: Settings | None = None, begun: bool = True) -> Plan:
        """With `earlier`, its engine and precision stay. If the run has `begun`, so does how the weights are held."""
        kept = {name: getattr(earlier, name) for name in (KEPT if begun else ("engine", "precision")) if earlier}
        case = self.case(lengths, machine)
        case = replace(case, config=case.config.replace(**kept))
        settings = choose(case)
        # On a CPU a failure is unlikely with room to spare, and the probe costs as much as a step.
        probe = not case.machine.is_cpu or 2 * case.footprint(settings).peak > case.machine.capacity
        settings = replace(settings, probe=probe, quantisable=bool(case.config.lora_r) and case.model.quantisable)
        reasons = explain(case, settings) | {name: f"{value}: as the run had it." for name, value in kept.items()}
        return self._describe(case, settings, reasons, list(kept))

    def restate(self, lengths: np.ndarray, machine: Machine, settings: Settings, old: Plan) -> Plan:
        """The plan for settings that are already decided, and may have changed since `old` was made."""
        before = values(old.settings)
        reasons = {
            name: old.reasons[name] if before[name] == value else f"{value}: as the run had it."
            for name, value in values(settings).items()
        }
        return self._describe(self.case(lengths, machine), settings, reasons, KEPT)

    def _describe(self, case: Case, settings: Settings, reasons: dict[str, str], kept: list[str]) -> Plan:
        machine, needed, config = case.machine, case.footprint(settings), case.config
        problems, model = _problems(case, settings), case.model
        wants_fewer_bits = bool(config.lora_r and (problems or settings.quantization != "none"))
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
            fixes=find_fixes(case, lambda other: examine(other, self._model_config), kept) if problems else [],
            warnings=model.warnings + [_GUESSED] * machine.guessed + _experts_warning(model) * wants_fewer_bits,
            basis=basis(config, machine),
        )


def basis(config: Config, machine: Machine) -> dict[str, Any]:
    """What may differ when a run is resumed, and calls for a new plan if it does."""
    asked = {"token_budget": config.token_budget, "recompute": config.recompute}
    return {"ranks": machine.ranks, "device": machine.name, "device_bytes": machine.size, **asked}


def _experts_warning(model: Anatomy) -> list[str]:
    if model.quantisable:
        return []
    share = model.whole.linear / (model.whole.linear + model.whole.plain)
    return [
        f"Quantisation reaches only {share:.0%} of this model's weights. It takes linear layers alone, so stacked "
        "experts keep their full size."
    ]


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
