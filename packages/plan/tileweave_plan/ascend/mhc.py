"""The mHC boundary on Ascend. Ranks share nothing, so one plan serves them all."""

from functools import lru_cache

from tileweave_plan.ascend.cores import DEFAULT_CUBE_CORES, DEFAULT_SPLIT, TARGET, core_queues
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.mhc import schedule_mhc
from tileweave_plan.mhc.graph import Group, MhcOp, MhcSpec, fuse
from tileweave_plan.model import Direction, Op, Plan, Tile

_PARAMETER_COLUMNS = 256


def ascend_mhc_ops(spec: MhcSpec, direction: Direction) -> tuple[MhcOp, ...]:
    rows, hidden = spec.token_tile or DEFAULT_SPLIT, spec.hidden_size
    mapping = Group("mapping", ("mapping",), rows, hidden)
    block_input = Group("block_input", ("input_mix", "rms_norm"), rows, hidden)
    groups = [
        Group("pack_phi", ("pack_phi",), None, _PARAMETER_COLUMNS),
        Group("post_mix", ("post_mix",), rows, hidden),
        Group("projection", ("projection",), rows, hidden),
        # The shifted form's input mix needs no projection, so it runs while the cube cores do.
        *([block_input, mapping] if spec.shifted else [mapping, block_input]),
        Group("prepare", ("pre_grad", "mapping_grad", "norm_grad", "overlap_sum"), rows, hidden),
        Group("phi_grad", ("phi_grad", "projection_grad"), rows, hidden),
        Group("previous_grad", ("input_mix_grad", "post_mix_grad", "mix_sum"), rows, hidden),
        Group("parameter_sum", ("parameter_sum",), None, _PARAMETER_COLUMNS),
    ]
    return fuse(spec, direction, groups)


@lru_cache(PLANS_KEPT)
def plan_ascend_mhc(
    spec: MhcSpec, direction: Direction, num_cube_cores: int = DEFAULT_CUBE_CORES
) -> Plan[MhcSpec]:
    """A task takes `spec.token_tile` whole tokens. Every op but `terminate` is an `MhcOp`."""
    if num_cube_cores < 1:
        raise ValueError(f"num_cube_cores={num_cube_cores} must be at least 1")
    steps = ascend_mhc_ops(spec, direction)
    builder = schedule_mhc(spec, steps, tile_by_tile=False)
    builder.add("terminate", [Tile()], waits=["done"])
    results = dict.fromkeys(name for op in steps for name in op.writes)
    ops = (*steps, Op("terminate", "vector", tuple(results), ()))
    queues = core_queues(ops, builder.queues()[0].tasks, num_cube_cores)
    return Plan("mhc", direction, TARGET, spec, ops, builder.events(), queues)
