"""The routed expert FFN: its graph, and its plans for the `sm90` and `cpu` targets."""

from tileweave_plan.moe.activation import Activation
from tileweave_plan.moe.chunks import CollectiveMoe, plan_collective_moe
from tileweave_plan.moe.schedule import plan_moe, plan_parallel_moe
from tileweave_plan.moe.spec import (
    Addition,
    Extent,
    MoeSpec,
    MoeSplit,
    ParallelMoe,
    SplitMoe,
    cpu_split,
    max_blocks,
)

__all__ = [
    "Activation",
    "Addition",
    "CollectiveMoe",
    "Extent",
    "MoeSpec",
    "MoeSplit",
    "ParallelMoe",
    "SplitMoe",
    "cpu_split",
    "max_blocks",
    "plan_collective_moe",
    "plan_moe",
    "plan_parallel_moe",
]
