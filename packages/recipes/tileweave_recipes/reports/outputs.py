"""The names of what Tileweave writes, and how to tell it from a user's files."""

import re
from pathlib import Path

RECORD = "job.json"
METRICS = "metrics.jsonl"
LOG = "train.log"
TRACEBACK = "traceback.txt"
HYDRA = ".hydra"
BOARD = "tensorboard"
CHECKPOINTS = "checkpoints"
EARLIER = "earlier"
TABLE = "report.txt"
PICTURE = "report.png"

# A file of ours, how its text begins, and the names beside it that are then ours too.
_SIGNS = (
    (
        RECORD,
        rb'\{\s*"version": \d+,\s*"overrides"',
        (METRICS, LOG, TRACEBACK, BOARD, CHECKPOINTS, EARLIER),
    ),
    (TABLE, rb"job +settings +status ", (PICTURE,)),
    ("multirun.yaml", rb"hydra:", ()),
)


def has_results(folder: Path) -> bool:
    metrics = folder / METRICS
    has_rows = metrics.is_file() and metrics.stat().st_size > 0
    return has_rows or any((folder / CHECKPOINTS).glob("step-*[0-9]"))


def own_names(folder: Path) -> set[str]:
    """What Tileweave's commands have written directly into `folder`."""
    names = {"plan", "bench"} if folder.name == "outputs" else set()
    for name, beginning, others in _SIGNS:
        if (folder / name).is_file():
            with (folder / name).open("rb") as stream:
                if re.match(rb"(\xef\xbb\xbf)?" + beginning, stream.read(4096)):
                    names |= {name, *others}
    saved = [*folder.glob("step-*.partial"), *(p.parent for p in folder.glob("step-*/state.json"))]
    return names | {path.name for path in saved}
