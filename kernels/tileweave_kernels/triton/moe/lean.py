"""Tiles that pad, spill and hold less than the measured ones. The tile sweep times them."""

from dataclasses import replace

from tileweave_kernels.triton.moe.tiling import Tiling, built_in_table


def lean_tiling(kind: str) -> Tiling:
    tiling = built_in_table()[kind]
    match kind:
        case "wide":
            act_grad = tiling.act_grad._replace(epilogue=32)
            return replace(tiling, act_grad=act_grad, copies=("dy_rows",))
        case "fine":
            return replace(tiling, act_grad=tiling.act_grad._replace(epilogue=16))
        case "narrow":
            return replace(tiling, block_rows=64)
        case "small":
            return replace(tiling, block_rows=32, forward="staged", backward="staged")
    return tiling
