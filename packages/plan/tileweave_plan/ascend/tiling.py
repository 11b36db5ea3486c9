"""The records from which Ascend's matmul and SwiGLU kernels read their tile sizes."""

import struct

from tileweave_plan.ascend.moe import OPS, AscendMoe
from tileweave_plan.model import Direction

_PLACEHOLDER = 4096
"""Stands for the length of the grouped axis, which the device overwrites."""

_FROM_GROUP_LIST = 0xFFFFFFFF
_MATMUL_SLOTS = 504
_SWIGLU_RECORD = struct.Struct("<IIQQII48x")
_SWIGLU_BASE_ROWS = 19
_SWIGLU_BASE_COLUMNS = {"forward": 512, "backward": 256}


def _matmul_shape(spec: AscendMoe, op: str) -> tuple[int, int, int, str]:
    """M, N, K, and the axis that the experts share."""
    hidden, width, outputs = spec.hidden_size, spec.intermediate_size, spec.width("z")
    if op in ("w1_grad", "w2_grad"):
        matrix = (hidden, outputs) if op == "w1_grad" else (width, hidden)
        m, n = matrix if spec.layout == "EIO" else reversed(matrix)
        return m, n, _PLACEHOLDER, "k"
    n, k = {
        "up_proj": (outputs, hidden),
        "down_proj": (hidden, width),
        "act_grad": (width, hidden),
        "gate_grad": (hidden, outputs),
    }[op]
    return _PLACEHOLDER, n, k, "m"


def matmul_record(spec: AscendMoe, op: str) -> bytes:
    m, n, k, grouped_axis = _matmul_shape(spec, op)
    fields = {
        "groups": ((0,), spec.num_local_experts),
        "cores, used cores": ((1, 418), spec.num_cube_cores),
        "single weight, x, y": ((7, 8, 9), 1),
        "grouped axis": ((10,), 0 if grouped_axis == "m" else 2),
        "M": ((14, 419, 423), m),
        "N": ((290, 420), n),
        "K": ((421, 422, 425), k),
        "M list": ((34,), _FROM_GROUP_LIST if grouped_axis == "m" else m),
        "K list": ((162,), _FROM_GROUP_LIST if grouped_axis == "k" else k),
        "N per core": ((424,), 256),
        "base M": ((426,), 128),
        "base N": ((427,), 256),
        "base K": ((428,), 64),
        "L1 depth A, B": ((429, 430), 8),
        "step M, N": ((431, 432), 1),
        "L1 bytes": ((437,), 393216),
        "L0C bytes": ((438,), 131072),
        "batch sizes": ((440, 441, 442, 443), 1),
        "step Ka, Kb": ((444, 445), 4),
        "L0A, L0B buffers": ((448, 449), 2),
        "L0C buffers": ((450,), 1),
    }
    values = {slot: value for slots, value in fields.values() for slot in slots}
    return struct.pack(f"<{_MATMUL_SLOTS}I", *(values.get(s, 0) for s in range(_MATMUL_SLOTS)))


def swiglu_record(spec: AscendMoe, direction: Direction) -> bytes:
    aligned = double_buffer = 1
    tile = (spec.split, spec.intermediate_size)
    base = (_SWIGLU_BASE_ROWS, _SWIGLU_BASE_COLUMNS[direction])
    return _SWIGLU_RECORD.pack(aligned, double_buffer, *tile, *base)


def tiling_files(spec: AscendMoe, direction: Direction) -> dict[str, bytes]:
    """Each file's name and contents."""
    files = {}
    for op in OPS[direction]:
        if op.unit == "cube":
            files[f"{op.name}_tiling.bin"] = matmul_record(spec, op.name) * spec.num_cube_cores
        elif op.name.startswith("swiglu"):
            copies = 2 * spec.num_cube_cores + 1
            files[f"{op.name}_tiling.bin"] = swiglu_record(spec, direction) * copies
    return files


TILING_FILES = frozenset(name for direction in OPS for name in tiling_files(AscendMoe(), direction))
"""The names that either pass uses."""
