"""The structs of `csrc/arguments.h`, which says what each field holds."""

from ctypes import Structure, c_float, c_int64
from typing import Any

import torch

COUNTER_BYTES = 64
TICKS_PER_SECOND = 50_000_000
MOST_STRIDE = 65535
"""The values from one row to the next that a cube core's load can step over."""
TYPES = (torch.bfloat16, torch.float16, torch.float32)


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (Structure,), {"_fields_": fields, "__slots__": ()})


Queue = _struct("Queue", (c_int64, "first_task num_tasks num_workers"))
LaunchArguments = _struct(
    "Launch",
    (c_int64, "tasks events"),
    (Queue, "cube vector"),
    (c_int64, "table skipped one zeros failure timeout rank num_ranks"),
    (c_int64, "counters arrivals turn peer_offsets block"),
)
Matrix = _struct("Matrix", (c_int64, "address stride type"))
Stack = _struct("Stack", (c_int64, "first second expert_stride stride transposed"))
MoeArguments = _struct(
    "MoeArguments",
    (c_int64, "hidden_size intermediate_size split accumulate"),
    (c_float, "limit unused"),
    (c_int64, "sent received results returned x_rows z a da dz"),
    (Stack, "w1 w2 dw1 dw2"),
    (c_int64, "expert_starts dispatch_runs combine_runs tilings"),
)
MhcArguments = _struct(
    "MhcArguments",
    (c_int64, "num_tokens hidden_size num_streams token_tile parameter_columns num_iters"),
    (c_int64, "shifted opens closes eps_inside_sqrt"),
    (c_float, "hc_eps norm_eps projection_eps over_hidden_size over_streams_size unused"),
    (Matrix, "previous_output residual previous_post_mix previous_residual_mix"),
    (Matrix, "phi alpha bias norm_weight streams pre"),
    (Matrix, "pre_mix post_mix residual_mix block_input statistics"),
    (Matrix, "grad_new_residual grad_pre_mix grad_post_mix grad_residual_mix grad_block_input"),
    (Matrix, "grad_previous_output grad_residual grad_previous_pre_mix grad_previous_post_mix"),
    (Matrix, "grad_previous_residual_mix grad_phi grad_alpha grad_bias grad_norm_weight"),
    (Matrix, "packed_phi projected grad_projected gains grad_streams"),
    (Matrix, "phi_sums logit_sums norm_weight_sums divisors"),
)
