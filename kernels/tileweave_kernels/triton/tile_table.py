"""Tile sizes: the committed table, and the rule that picks an entry for a shape."""

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tileweave_kernels.common.signatures import forget_signatures
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.graph import MATMULS
from tileweave_plan.moe.spec import BLOCK_ROWS, FP8_BLOCK

FORMAT_VERSION = 3
BUILT_IN_TABLE = Path(__file__).with_name("tiles.json")
KINDS = ("wide", "narrow", "fine", "small", "portable", "float32", "fp8", "fp8_portable")
COPIES = ("x_rows", "dy_rows", "x_rows_again")
MHC_RUNS = (64, 128)
"""The columns that the mHC kernels may take in a step. The first is the default."""


class OpTile(NamedTuple):
    columns: int
    depth: int
    """The step along the summed axis."""
    stages: int
    """How many steps' operands are in shared memory at once."""
    warps: int
    """The megakernel runs with the most that any op of its pass asks for."""
    span: int = 1
    """The most tiles in one task. A task of act_grad always has one."""
    epilogue: int = 64
    """How many columns are written at a time."""
    tma_store: bool = False


@dataclass(frozen=True)
class Tiling:
    block_rows: int
    weight_rows: int
    """The height of a weight gradient's tile."""
    group: int
    lag: int
    tma: bool
    copies: tuple[str, ...]
    forward: str
    backward: str
    """What `launch="auto"` means in each direction."""
    up_proj: OpTile
    down_proj: OpTile
    act_grad: OpTile
    gate_grad: OpTile
    w1_grad: OpTile
    w2_grad: OpTile
    hoist: bool = True
    """Whether the megakernel keeps in registers what all tasks share. FP8 has none to spare."""

    def rows_multiplied(self, num_rows: int) -> int:
        """For an expert with `num_rows`, padding included."""
        return num_rows + -num_rows % self.block_rows


def kind_of(spec: MoeSpec, arch: int) -> str:
    """Only "small" depends on the token count, so a layer compiles for at most two kinds."""
    if spec.fp8:
        return "fp8" if arch == 90 and spec.dtype != "float32" else "fp8_portable"
    if spec.dtype == "float32":
        return "float32"
    if arch != 90:
        return "portable"
    weight_bytes = 6 * spec.num_experts * spec.hidden_size * spec.intermediate_size
    if weight_bytes >= 2**26 and spec.num_tokens * spec.top_k <= 64 * spec.num_experts:
        return "small"
    if spec.intermediate_size <= 384:
        return "fine"
    return "narrow" if spec.intermediate_size < 1536 else "wide"


class Table(NamedTuple):
    kinds: dict[str, Tiling]
    mhc_run: int = MHC_RUNS[0]


_in_use: Table | None = None


def tiling_for(spec: MoeSpec, arch: int) -> Tiling:
    kind = kind_of(spec, arch)
    return (_in_use or _built_in()).kinds.get(kind) or built_in_table()[kind]


def mhc_run(arch: int) -> int:
    return (_in_use or _built_in()).mhc_run if arch == 90 else MHC_RUNS[0]


def use_tile_table(path: str | os.PathLike[str] | None) -> None:
    """Takes tile sizes from a table that the tile sweep wrote. None restores the built-in one.

    Kinds that the table leaves out keep their built-in tiles. Call it between steps.
    """
    use(None if path is None else read_table(Path(path)))


def use(table: Table | None) -> None:
    global _in_use
    _in_use = table
    forget_signatures()


@cache
def _built_in() -> Table:
    return read_table(BUILT_IN_TABLE)


def built_in_table() -> dict[str, Tiling]:
    return _built_in().kinds


def write_table(
    path: Path, table: dict[str, Tiling], measured_on: str, mhc_run: int = MHC_RUNS[0]
) -> None:
    """Writes one line for each op, so that a new sweep reads well as a diff."""
    entries = []
    for kind, tiling in table.items():
        values = asdict(tiling) | {op: getattr(tiling, op)._asdict() for op in MATMULS}
        lines = ",\n".join(f'      "{key}": {json.dumps(value)}' for key, value in values.items())
        entries.append(f'    "{kind}": {{\n{lines}\n    }}')
    heading = [("version", FORMAT_VERSION), ("measured_on", measured_on), ("mhc_run", mhc_run)]
    head = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in heading)
    path.write_text("{\n" + head + '  "kinds": {\n' + ",\n".join(entries) + "\n  }\n}\n")


def read_table(path: Path) -> Table:
    """Earlier versions lack keys that have defaults. Other keys at the top are ignored."""
    try:
        document = json.loads(path.read_bytes())
        _require(isinstance(document, dict), "it is not a JSON object")
        version = document.get("version")
        _require(
            version in range(1, FORMAT_VERSION + 1),
            f"its version is {version!r}, and this release reads versions 1 to {FORMAT_VERSION}",
        )
        _require(isinstance(document.get("kinds"), dict), "it has no object 'kinds'")
        kinds = {kind: _read_tiling(kind, entry) for kind, entry in document["kinds"].items()}
        table = Table(kinds, document.get("mhc_run", MHC_RUNS[0]))
        _check_choices("the table", table, mhc_run=MHC_RUNS)
        return table
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"the tile table {path} cannot be used: {error}") from error


def _read_tiling(kind: str, entry: Any) -> Tiling:
    _require(kind in KINDS, f"the kind {kind!r} is none of {KINDS}")
    names = [field.name for field in fields(Tiling) if field.default is MISSING]
    _require(isinstance(entry, dict) and {*entry} >= {*names}, f"{kind} needs the keys {names}")
    tiles = {op: OpTile(**entry[op]) for op in MATMULS}
    tiling = Tiling(**entry | tiles | {"copies": tuple(entry["copies"])})
    launches, sizes, switch = ("megakernel", "staged"), (16, 32, 64, 128, 256), (False, True)
    _check_choices(kind, tiling, block_rows=BLOCK_ROWS, weight_rows=sizes, tma=switch)
    _check_choices(kind, tiling, group=range(1, 1025), lag=range(1025), hoist=switch)
    _check_choices(kind, tiling, forward=launches, backward=launches)
    _require({*tiling.copies} <= {*COPIES}, f"{kind}.copies may only hold {COPIES}")
    if kind.startswith("fp8"):
        one = (FP8_BLOCK,)
        _check_choices(kind, tiling, block_rows=one, weight_rows=one, copies=((),))
        _check_choices(f"{kind}.up_proj", tiling.up_proj, columns=sizes[-1:])
        for op, tile in tiles.items():
            _check_choices(f"{kind}.{op}", tile, columns=sizes[3:], depth=one, epilogue=sizes[:3])
    for op, tile in tiles.items():
        _check_choices(f"{kind}.{op}", tile, columns=sizes[1:], depth=sizes, epilogue=sizes)
        _check_choices(f"{kind}.{op}", tile, stages=range(1, 9), warps=(4, 8, 16))
        _check_choices(f"{kind}.{op}", tile, span=range(1, 1025), tma_store=switch)
    return tiling


def _check_choices(where: str, entry: Any, **choices: Any) -> None:
    for name, allowed in choices.items():
        value = getattr(entry, name)
        valid = type(value) is type(allowed[0]) and value in allowed
        _require(valid, f"{where}.{name} is {value!r}, which is not in {allowed}")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
