"""Cuts the MoE's ops into tasks for a number of workers. No choice here changes a result's bits."""

from tileweave_plan.cache import SMALLEST_BUCKET
from tileweave_plan.moe import Extent, MoeSpec, MoeSplit
from tileweave_plan.sizes import ceil_div

_SIDES = (256, 128, 64)
"""Of a tile. The C++ matmul takes no more columns than the first."""
_MOST_ROWS, _FEWEST_ROWS = 288, 32
"""Of a slice. The matmul takes no more at once, and sums a handful of rows in another order."""
_MOST_TOKENS = 64
_TASKS_A_WORKER = 4
"""In each op. Larger tiles are faster, and smaller ones leave fewer workers idle at the end."""
_TASKS_AHEAD = 64
"""The fewest between a producer and its consumer, so that workers seldom wait."""


def native_split(spec: MoeSpec, num_workers: int) -> MoeSplit:
    hidden, width, widest = spec.hidden_size, spec.intermediate_size, _SIDES[0]
    # The smallest bucket is cut for a single token, as in generating.
    num_routes = spec.top_k * (spec.num_tokens if spec.num_tokens > SMALLEST_BUCKET else 1)
    num_tasks, num_busy = _TASKS_A_WORKER * num_workers, min(num_routes, spec.num_experts)
    area, height = num_routes * min(spec.z_width, hidden) // num_tasks, num_routes // num_busy
    columns = next((n for n in _SIDES if n * min(n // 2, height) <= area), _SIDES[-1])
    slice_rows = min(max(area // columns, _FEWEST_ROWS), _MOST_ROWS)
    enough_slices = ceil_div(2 * num_workers * widest, width)
    # A tile of a weight gradient sums all of its expert's rows, so only its size can shrink.
    grad_area = (spec.z_width + width) * hidden // num_workers
    grad_tile = Extent(next((n for n in _SIDES if n * widest <= grad_area), _SIDES[-1]), widest)
    tasks_an_expert = ceil_div(hidden + width, columns) * num_busy / spec.num_experts
    return MoeSplit(
        block_rows=None,
        up_proj=columns // spec.activation.arity,
        down_proj=columns,
        act_grad=widest,  # Its tiles are the parts of a sum.
        gate_grad=columns,
        w1_grad=grad_tile,
        w2_grad=grad_tile,
        combine=min(ceil_div(spec.num_tokens, num_workers), _MOST_TOKENS),
        lag=int(max(_TASKS_AHEAD, num_tasks) / tasks_an_expert) + 1,
        num_slices=min(ceil_div(num_routes, slice_rows), enough_slices),
        slice_rows=slice_rows,
    )
