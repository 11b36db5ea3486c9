"""`results.jsonl`: the latest result of each item on each kind of hardware, one to a line."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path

from tileweave_bench.harness.results import Result, Verdict
from tileweave_bench.qualify.fingerprint import fingerprint
from tileweave_recipes.machine.files import replace_text

FILE = Path(__file__).with_name("results.jsonl")
_VERSION = 1


@dataclass(frozen=True)
class Record:
    item: str
    device: str
    """The type: "cuda", "npu" or "cpu"."""
    hardware: str
    outcome: str
    """One of "passed", "failed", "crashed", "hung" or "device fault"."""
    detail: str = ""
    commit: str = ""
    backend: str = ""
    arch: str = ""
    blocks: Sequence[str] = ()
    fingerprint: str = ""
    """Empty for kernels that are older than fingerprints."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of packages, with a CPU's threads."""
    dtype: str = ""
    rows: Sequence[Result] = ()
    targets: Sequence[Verdict] = ()

    @property
    def cases(self) -> dict[str, list[Result]]:
        return {case: [*rows] for case, rows in groupby(self.rows, lambda row: row.case)}

    @property
    def precision(self) -> str:
        return self.dtype.replace("bfloat", "BF").replace("float", "FP")

    @property
    def is_current(self) -> bool:
        """Whether its kernels are the installed ones."""
        if not self.fingerprint:
            return False
        return self.fingerprint == fingerprint(self.backend, self.arch, self.blocks)


def read(path: Path | None = None) -> list[Record]:
    path, records = path or FILE, []
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        try:
            if line.strip():
                records.append(_parse(json.loads(line)))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"line {number} of {path} is not a result: {error}") from error
    return records


def _parse(fields: dict) -> Record:
    if (version := fields.pop("version")) != _VERSION:
        raise ValueError(f"its version is {version}, and this release reads version {_VERSION}")
    rows = [Result(**row) for row in fields.pop("rows", ())]
    targets = [Verdict(**target) for target in fields.pop("targets", ())]
    return Record(**fields, rows=rows, targets=targets)


def add(record: Record) -> None:
    """Replaces the item's earlier result on the same hardware."""
    latest = {(each.hardware, each.item): each for each in [*read(), record]}
    lines = [json.dumps({"version": _VERSION} | asdict(each)) for each in latest.values()]
    replace_text(FILE, "".join(f"{line}\n" for line in lines))
