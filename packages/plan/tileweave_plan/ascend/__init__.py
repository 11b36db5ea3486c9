"""The `ascend910b` target: C cube cores and 2C vector cores, each kind with a queue of its own."""

from tileweave_plan.ascend.cores import DEFAULT_CUBE_CORES, TARGET
from tileweave_plan.ascend.mhc import plan_ascend_mhc
from tileweave_plan.ascend.moe import AscendMoe, plan_ascend_group, plan_ascend_moe

__all__ = [
    "DEFAULT_CUBE_CORES",
    "TARGET",
    "AscendMoe",
    "plan_ascend_group",
    "plan_ascend_mhc",
    "plan_ascend_moe",
]
