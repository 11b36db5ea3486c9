"""A job's output folder: one job at a time, and no job's results lost to the next."""

import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from tileweave_recipes.reports import outputs
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.training.checkpoints import checkpoint_dir

_logger = logging.getLogger(__name__)


@dataclass
class JobFolder:
    path: Path
    hydra_files: dict[str, str] = field(default_factory=dict)  # The text of each, by name.

    def begin(self, record: JobRecord, start: Path | None = None, steps_done: int = 0) -> None:
        """Makes the folder this job's, which has loaded `start` and is about to take a step."""
        if outputs.has_results(self.path):
            previous = JobRecord.find(self.path) or JobRecord([])
            saved_in = previous.config and previous.config["checkpoint"]["dir"]
            root = checkpoint_dir(saved_in or None, self.path)
            if not start or start.parent.resolve() != root.resolve():
                self._archive_results(carries_on=False)
            elif previous.settings() == record.settings():
                record = replace(record, settings_since=previous.settings_since)
            else:
                self._archive_results(carries_on=True)
                record = replace(record, settings_since=steps_done)
        record.write(self.path)
        (self.path / outputs.TRACEBACK).unlink(missing_ok=True)
        (self.path / outputs.HYDRA).mkdir(exist_ok=True)
        for name, text in self.hydra_files.items():
            (self.path / outputs.HYDRA / name).write_text(text, "utf-8", "backslashreplace")

    def end(self, record: JobRecord) -> None:
        """Records how the job ended, unless the folder's results are those of another."""
        begun = JobRecord.find(self.path) or JobRecord([], "refused")
        is_own = json.dumps(begun.config) == json.dumps(record.config)
        if (is_own and begun.status == "unfinished") or not outputs.has_results(self.path):
            replace(record, settings_since=begun.settings_since).write(self.path)

    def _archive_results(self, carries_on: bool) -> None:
        places = (self.path / outputs.EARLIER / str(number) for number in count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir(parents=True)
        for name in (outputs.RECORD, outputs.HYDRA, outputs.TRACEBACK, outputs.METRICS):
            if (source := self.path / name).exists():
                (shutil.copytree if source.is_dir() else shutil.copy2)(source, place / name)
        if not carries_on:
            (self.path / outputs.METRICS).unlink(missing_ok=True)
            if (board := self.path / outputs.BOARD).exists():
                board.rename(place / outputs.BOARD)
        _logger.info("the results of the job that was here before are kept in %s", place)


@contextmanager
def lock_folder(folder: Path, setting: str) -> Iterator[None]:
    """The system frees the lock when the process ends, so a killed job leaves none behind."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another job is running in {folder}; wait for it, or choose another {setting}"
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder. Their jobs run unguarded.
        yield
    finally:
        os.close(descriptor)
