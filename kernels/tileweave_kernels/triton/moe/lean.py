"""Tiles that pad, spill, move and hold less than the measured ones. The tile sweep times them."""

from dataclasses import replace

from tileweave_kernels.triton.moe.tiling import Table, Tiling, built_in_table
from tileweave_plan.mhc.schedule import MOST_LEAN_HIDDEN_SIZE

LEAN_MHC = Table(
    {}, mhc_lean_forward=MOST_LEAN_HIDDEN_SIZE, mhc_lean_backward=MOST_LEAN_HIDDEN_SIZE
)
"""Both passes of mHC on their lean plans, wherever they have one."""


def lean_tiling(kind: str) -> Tiling:
    tiling = replace(built_in_table()[kind], hoist=False)
    match kind:
        case "wide":
            # Two of these fit a multiprocessor, so one's epilogue can overlap the other's matmul.
            act_grad = tiling.act_grad._replace(columns=128, stages=3, epilogue=16)
            return replace(tiling, act_grad=act_grad, copies=("dy_rows",))
        case "fine":
            return replace(tiling, act_grad=tiling.act_grad._replace(epilogue=16))
        case "narrow":
            return replace(tiling, block_rows=64)
        case "small":
            return replace(tiling, block_rows=32, forward="staged", backward="staged")
        case "fp8":
            w1_grad, w2_grad = (t._replace(columns=128) for t in (tiling.w1_grad, tiling.w2_grad))
            return replace(tiling, w1_grad=w1_grad, w2_grad=w2_grad)
    return tiling
