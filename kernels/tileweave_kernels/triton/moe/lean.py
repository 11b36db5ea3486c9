"""Tiles that pad, spill, move and hold less than the measured ones. The tile sweep times them."""

from dataclasses import replace

from tileweave_kernels.triton.tile_table import Tiling, built_in_table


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
