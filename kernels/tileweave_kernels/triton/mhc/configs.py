"""Which kernel runs each op of an `sm90` plan, and with what inner tile, warps and stages."""

from typing import Any, NamedTuple

from triton import next_power_of_2

from tileweave_kernels.triton.mhc import forward, mapping, parameter_grad, streams_grad
from tileweave_plan.mhc.graph import MhcOp, MhcSpec


class Config(NamedTuple):
    """`block` is the step of the kernel's loop, and `stages` how many steps are in flight."""

    kernel: Any
    warps: int = 4
    block: int = 1
    stages: int = 1
    group: int = 1
    """The streams that share one product."""


def config_of(op: MhcOp, spec: MhcSpec, shared_bytes: int, run: int) -> Config:
    """`shared_bytes` is the shared memory that one program may use. `run` is the tile table's."""
    row_warps = min(max(next_power_of_2(spec.hidden_size) // 1024, 1), 16)
    configs = {
        "pack_phi": Config(forward.pack_phi_kernel, 4, 128),
        "streams": Config(forward.streams_kernel, 4, 32),
        "mapping": Config(mapping.mapping_kernel, 1),
        "block_input": Config(forward.block_input_kernel, row_warps),
        "pre_grad": Config(streams_grad.pre_grad_kernel, 8, 2048),
        "mapping_grad": Config(mapping.mapping_grad_kernel, 1),
        "parameter_grad": Config(parameter_grad.parameter_grad_kernel, 8, 16),
        "parameter_sum": Config(parameter_grad.parameter_sum_kernel, 8, 128),
        "overlap_sum": Config(streams_grad.overlap_sum_kernel),
        "streams_grad": Config(streams_grad.streams_grad_kernel, 4, 32),
        "mix_sum": Config(streams_grad.mix_sum_kernel),
    }
    if spec.has_wide_tiles:
        warps, stages = 8 if op.rows == 64 else 4, 3 if shared_bytes > 200_000 else 1
        group = spec.num_streams if spec.num_streams in (2, 4) else 1
        configs |= {
            "streams": Config(forward.streams_kernel, warps, 64, stages, group),
            "parameter_grad": Config(parameter_grad.parameter_grad_kernel, 4, 32, 4),
            "streams_grad": Config(streams_grad.streams_grad_kernel, 4, 64, 3),
        }
        if run == 128:
            configs["streams"] = Config(forward.streams_kernel, 8, run, 2, group)
            configs["streams_grad"] = Config(streams_grad.streams_grad_kernel, 8, run, 3)
    return configs[op.name]
