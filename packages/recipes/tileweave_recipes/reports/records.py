"""`job.json`: what a job was asked to do, and how it ended."""

import json
import signal
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

FILE = "job.json"
_VERSION = 1

Status = Literal["unfinished", "finished", "interrupted", "failed", "refused", "dry run"]


@dataclass
class JobRecord:
    overrides: list[str]
    status: Status = "unfinished"  # Still running, or killed outright.
    reason: str = ""  # For an interrupted job, the signal's name.
    config: dict[str, Any] | None = None
    estimated_bytes: int | None = None  # A rank's memory, of a dry run.

    @property
    def exit_code(self) -> int:
        if self.status == "interrupted":
            return 128 + signal.Signals[self.reason]
        return 0 if self.status in ("finished", "dry run") else 1

    def write(self, folder: Path) -> None:
        partial = folder / f"{FILE}.partial"
        partial.write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=1))
        partial.replace(folder / FILE)

    @classmethod
    def read(cls, folder: Path) -> "JobRecord":
        path = folder / FILE
        try:
            fields = json.loads(path.read_text())
            if (version := fields.pop("version")) == _VERSION:
                return cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a Tileweave job record: {error}") from error
        raise ValueError(f"{path} has format version {version}; upgrade Tileweave to read it")
