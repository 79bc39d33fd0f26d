"""Where everything lives in a run folder, the only channel between the kernel and the ranks (docs/run-folder.md)."""

import os
import time
from pathlib import Path
from typing import Any, Literal

from nbkit.config import Config
from nbkit.errors import RunError
from nbkit.system.files import read_json, write_json
from nbkit.version import VERSION

FORMAT_VERSION = 1

Kind = Literal["train", "launch"]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.header_file = self.path / "run.json"
        self.config_file = self.path / "config.yaml"
        self.settings_file = self.path / "settings.json"
        self.plan_file = self.path / "plan.json"
        self.base_file = self.path / "base.json"
        self.stop_file = self.path / "stop"
        self.source = self.path / "source"
        self.data = self.path / "data"
        self.report_file = self.data / "report.json"
        self.events = self.path / "events"
        self.logs = self.path / "logs"
        self.checkpoints = self.path / "checkpoints"
        self.adapter = self.path / "adapter"
        self.model = self.path / "model"

    def exists(self) -> bool:
        return self.header_file.is_file()

    def create(self, kind: Kind, **header: Any) -> None:
        """The header goes last, since it is what makes a folder a run."""
        for folder in (self.events, self.logs):
            folder.mkdir(parents=True, exist_ok=True)
        header = {"version": FORMAT_VERSION, "kind": kind, "nbkit": VERSION, "created": time.time(), **header}
        write_json(self.header_file, header)

    def header(self) -> dict[str, Any]:
        try:
            header: dict[str, Any] = read_json(self.header_file)
        except (OSError, ValueError):
            raise RunError(f"{self.path} is not a run folder: it has no readable run.json. Check the path.") from None
        if header.get("version") != FORMAT_VERSION:
            raise RunError(
                f"{self.path} has format version {header.get('version')}; this nbkit reads {FORMAT_VERSION}. "
                "Upgrade nbkit."
            )
        return header

    def config(self) -> Config:
        """The run's config, with paths inside the folder pointing at where the folder is now."""
        config = Config.load(self.config_file).replace(output_dir=self.path)
        own_data = self.header().get("own_data")
        return config.replace(data=self.path / own_data) if own_data else config

    def result(self) -> Path:
        """Where the run's result is, or will be."""
        return self.adapter if self.config().lora_r else self.model

    def has_result(self) -> bool:
        return self.adapter.exists() or self.model.exists()

    def log_file(self, rank: int | None) -> Path:
        return self.logs / ("supervisor.log" if rank is None else f"rank-{rank}.log")

    def stack_file(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.stack"

    def value_file(self, rank: int) -> Path:
        """What a launched function returned."""
        return self.path / f"value-{rank}.pickle"
