"""`job.json`: what a job was asked to do, and how it ended."""

import json
import signal
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from tileweave_recipes.machine.files import read_json, write_json
from tileweave_recipes.reports.outputs import RECORD

_VERSION = 2  # Version 1 had no `settings_since`.

RESUMABLE_KEYS = frozenset(
    {"train.steps", "train.validate_every", "train.tensorboard", "train.timeout_seconds"}
    | {"checkpoint.every", "checkpoint.keep", "checkpoint.at_end", "data.accept_changes"}
)
"""A job that is repeated with other values of these is still the same job."""

Status = Literal["unfinished", "finished", "interrupted", "failed", "refused", "dry run"]


@dataclass
class JobRecord:
    overrides: list[str]
    status: Status = "unfinished"  # Still running, or killed outright.
    reason: str = ""  # For an interrupted job, the signal's name.
    config: dict[str, Any] | None = None
    estimated_bytes: int | None = None  # A rank's memory, of a dry run.
    settings_since: int = 0  # The folder's steps up to this one were taken with other settings.

    @property
    def exit_code(self) -> int:
        if self.status == "interrupted":
            return 128 + signal.Signals[self.reason]
        return 0 if self.status in ("finished", "dry run") else 1

    def identity(self, ignored: Collection[str] = RESUMABLE_KEYS) -> set[str]:
        """The overrides that tell one job of a sweep from another."""
        words = (word.lstrip("+") for word in self.overrides)
        return {word for word in words if word.partition("=")[0] not in ignored}

    def settings(self) -> dict[str, str]:
        """The values of the config that bear on a step's results and speed."""
        return {
            f"{name}.{key}": json.dumps(value)
            for name, group in (self.config or {}).items()
            if isinstance(group, dict) and name != "checkpoint"
            for key, value in group.items()
            if f"{name}.{key}" not in RESUMABLE_KEYS
        }

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, _VERSION, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "JobRecord":
        return read_json(folder / RECORD, _VERSION, cls, "a Tileweave job record")

    @classmethod
    def find(cls, folder: Path) -> "JobRecord | None":
        """None where there is no record that can be read."""
        try:
            return cls.read(folder)
        except ValueError:
            return None
