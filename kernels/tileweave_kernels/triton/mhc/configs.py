"""Which kernel runs each op of an `sm90` plan, and with what inner tile, warps and stages."""

from typing import Any, NamedTuple

from triton import next_power_of_2

from tileweave_kernels.triton.mhc import forward, mapping, parameter_grad, streams_grad
from tileweave_plan.mhc_graph import MhcOp, MhcSpec


class Config(NamedTuple):
    """`block` is the step of the kernel's loop, and `stages` how many steps are in flight."""

    kernel: Any
    warps: int = 4
    block: int = 1
    stages: int | None = None
    extra: Any = None


def config_of(op: MhcOp, spec: MhcSpec) -> Config:
    tuned = spec.dtype == "bfloat16" and spec.num_streams <= 4
    row_warps = min(max(next_power_of_2(spec.hidden_size) // 1024, 1), 16)
    return {
        "pack_phi": Config(forward.pack_phi_kernel),
        "streams": Config(forward.streams_kernel, 4, *((64, 2) if tuned else (32, 1))),
        "mapping": Config(mapping.mapping_kernel),
        "block_input": Config(forward.block_input_kernel, row_warps),
        "pre_grad": Config(streams_grad.pre_grad_kernel, 4, 1024),
        "mapping_grad": Config(mapping.mapping_grad_kernel),
        "parameter_grad": Config(
            parameter_grad.parameter_grad_kernel, *((4, 32, 3) if tuned else (8, 16, 1))
        ),
        "parameter_sum": Config(parameter_grad.parameter_sum_kernel, 8),
        "streams_grad": Config(
            streams_grad.streams_grad_kernel, 4, *((64, 3) if tuned else (32, 1))
        ),
        "overlap_sum": Config(streams_grad.overlap_sum_kernel),
        "mix_sum": Config(streams_grad.mix_sum_kernel),
    }[op.name]
