"""Checks and times the mHC choices of a tile table, for `sweep_tiles.py`."""

from collections.abc import Mapping
from functools import partial
from math import inf

import torch
from torch import Tensor

from tileweave_bench import mhc, mhc_peers
from tileweave_bench.roster import OURS
from tileweave_kernels.mhc_interface import MhcInputs
from tileweave_kernels.triton.moe.tiling import MHC_RUNS, Table, use

SHAPES = [(16384, 2048), *mhc.SHAPES["cuda"]]
"""Tokens and hidden size, by rising hidden size. The run is chosen on the second."""

_LEAN_PASSES = ("mhc_lean_forward", "mhc_lean_backward")


def _boundary(table: Table, inputs: MhcInputs) -> mhc_peers.Boundary:
    boundary = mhc_peers.tileweave(inputs, "triton")

    def forward() -> tuple[Tensor, ...]:
        use(table)
        return boundary.forward()

    return boundary._replace(forward=forward)


def step_ms(
    tables: Mapping[str, Table], shape: tuple[int, int], device: torch.device, rounds: int = 9
) -> dict[str, float]:
    """A step of each form under each table. One that fails or is wrong takes forever."""
    builders = {f"{OURS} {name}": partial(_boundary, table) for name, table in tables.items()}
    ms = dict.fromkeys(builders, 0.0)
    for form in mhc.FORMS:
        inputs = mhc.random_inputs(
            (shape[0], 4, shape[1]), form == "shifted", torch.bfloat16, device
        )
        case = f"mHC {shape[0]}x{shape[1]} {form}"
        for result in mhc.measure(case, inputs, builders, rounds):
            if result.contender in ms:
                ms[result.contender] += result.figures.get("step_ms", inf)
                print(f"{case}, {result.contender}:", result.figures.get("step_ms", result.note))
    use(None)
    return dict(zip(tables, ms.values(), strict=True))


def fastest_choices(device: torch.device) -> tuple[Table, int]:
    """A table with no kinds, and how many candidates failed.

    A pass is lean up to the last hidden size before the one at which it first loses.
    """
    runs = step_ms({str(run): Table({}, run) for run in MHC_RUNS}, SHAPES[1], device)
    plain = chosen = Table({}, int(min(runs, key=runs.__getitem__)))
    times, leading = [*runs.values()], [*_LEAN_PASSES]
    for shape in SHAPES:
        tables = {name: plain._replace(**{name: shape[1]}) for name in leading}
        ms = step_ms({"plain": plain, **tables}, shape, device)
        times += ms.values()
        leading = [name for name in leading if ms[name] < ms["plain"]]
        if not leading:
            break
        chosen = chosen._replace(**dict.fromkeys(leading, shape[1]))
    return chosen, times.count(inf)
