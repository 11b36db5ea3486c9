"""The mHC boundary with `launch="megakernel"`: one launch for all of a plan's tasks."""

from dataclasses import replace

from torch import Tensor

from tileweave_kernels.common.mhc import MhcExecutable, MhcSignature
from tileweave_kernels.npu.megakernel import device as npu
from tileweave_kernels.npu.mhc.kernel_pass import MhcPass
from tileweave_plan.ascend import plan_ascend_mhc
from tileweave_plan.ascend.cores import DEFAULT_SPLIT
from tileweave_plan.sizes import ceil_div

_FEWEST_TOKENS = 16
"""In a task: the height of the cube's smallest tile. Each task leaves a sum as large as phi."""
_TASKS_PER_CORE = 2
"""Of each op, for a vector core. A bucket is more than half full, so none of them stays idle."""


def bind(signature: MhcSignature) -> MhcExecutable:
    spec, device = signature.spec, signature.device
    num_blocks = npu.num_blocks(device)
    share = ceil_div(spec.num_tokens, 2 * num_blocks * _TASKS_PER_CORE)
    tile = spec.token_tile or min(share + -share % _FEWEST_TOKENS, DEFAULT_SPLIT)
    spec = replace(spec, token_tile=max(tile, _FEWEST_TOKENS))
    plan = plan_ascend_mhc(spec, signature.direction, num_blocks)
    kernel = MhcPass(plan, device, signature.options)

    def run(tensors: dict[str, Tensor], num_tokens: int) -> None:
        npu.check_tensors(tensors, device)
        npu.start(kernel.launch(tensors, num_tokens, npu.failure_record(device)))

    return run
