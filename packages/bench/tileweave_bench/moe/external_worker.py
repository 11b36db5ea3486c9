"""Runs one peer for `external.py`, in an environment that has torch and nothing of Tileweave.

    python external_worker.py JOB TENSORS DESCRIPTOR

The first request says whether gradients are wanted. The worker replaces the problem in the file
TENSORS by its results, and answers with why it cannot run, if it cannot. Each later request names
a pass and a number of calls, and is answered with the milliseconds of one.
"""

import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

Passes = dict[str, Callable[[], Sequence[Tensor]]]
"""The forward returns y. The step adds the gradients, with gate's and up's apart after x's and
the routing weights'."""


def zentorch(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, _: Tensor
) -> Passes:
    """Its fused MoE, as vLLM calls it. It has no backward, and may repack the weights in place."""
    import zentorch

    if x.dtype == torch.bfloat16 and not zentorch._C.is_bf16_supported():
        raise NotImplementedError("it does not support BF16 on this processor")

    def forward() -> list[Tensor]:
        y, routes = torch.empty_like(x), (weights, ids.int())
        torch.ops.zentorch.zentorch_fused_moe(
            y, x, gate_up, down, None, None, *routes, False, "silu"
        )
        return [y]

    return {"forward": forward}


def _kt_layer(ids: Tensor, down_shape: Sequence[int], **settings: Any) -> Any:
    import kt_kernel

    num_experts, hidden_size, width = down_shape
    return kt_kernel.KTMoEWrapper(
        layer_idx=0,
        num_experts=num_experts,
        num_experts_per_tok=ids.shape[1],
        hidden_size=hidden_size,
        moe_intermediate_size=width,
        gpu_experts_mask=None,
        cpuinfer_threads=torch.get_num_threads(),
        threadpool_count=1,
        weight_path="",
        # With skewed routing, an expert can have more rows than there are tokens.
        chunked_prefill_size=max(len(ids), int(ids.flatten().bincount().max())),
        mode="sft",
        **settings,
    )


def kt_kernel(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, dy: Tensor
) -> Passes:
    """Its layer for full fine-tuning, without the repacking that follows an optimizer's step."""
    import kt_kernel

    if not hasattr(kt_kernel.kt_kernel_ext.moe, "AMXBF16_SFT_MOE"):
        raise NotImplementedError("its training kernels need AVX-512 with BF16, or AMX")
    if x.dtype != torch.bfloat16:
        raise NotImplementedError("it trains in BF16 only")
    layer = _kt_layer(ids, down.shape, method="AMXBF16_SFT", lora_rank=0, full_weight_grad=True)
    stacks = [stack.contiguous() for stack in (*gate_up.chunk(2, 1), down)]
    layer.load_weights_from_tensors(*stacks, torch.arange(len(down)))
    layer.init_full_weight_grad_buffers(*stacks)
    parameters = (layer.gate_proj_buf, layer.up_proj_buf, layer.down_proj_buf)

    def step() -> list[Tensor]:
        layer.release_authoritative_optimizer_grads()  # Its `zero_grad`.
        y = layer.forward(x, ids, weights)
        return [y, *layer.backward(dy), *(parameter.grad for parameter in parameters)]

    return {
        "forward": lambda: [layer.forward(x, ids, weights, save_for_backward=False)],
        "step": step,
    }


def kt_kernel_mxfp4(x: Tensor, ids: Tensor, weights: Tensor, *others: Tensor) -> Passes:
    """Its layer for LoRA on MXFP4. Its gate and up each have a first factor, which are equal."""
    import kt_kernel

    if not hasattr(kt_kernel.kt_kernel_ext.moe, "MXFP4_SFT_MOE"):
        raise NotImplementedError("its MXFP4 kernels need AVX2 alone, AVX-512 with BF16, or AMX")
    gate_up, gate_up_scales, down, down_scales, dy, gate_up_b, gate_up_a, down_b, down_a = others
    num_experts, rank, width = down_a.shape
    settings = {"lora_rank": rank, "lora_alpha": rank, "group_size": 32, "zero_point": False}
    shape = (*down.shape[:2], width)
    # It must have a limit, and no value reaches this one.
    layer = _kt_layer(ids, shape, method="MXFP4_SFT", swiglu_limit=1e4, **settings)
    stacks: dict[str, list[Tensor]] = {}
    for name, codes, exponents in zip(
        ("gate", "up", "down"),
        (*gate_up.chunk(2, 1), down),
        (*gate_up_scales.chunk(2, 1), down_scales),
        strict=True,
    ):
        scales = exponents.view(torch.float8_e8m0fnu).bfloat16()
        stacks |= {name: [*codes], f"{name}_scale": [*scales]}
    layer.load_mxfp4_weights(stacks, torch.arange(num_experts))
    gate_b, up_b = gate_up_b.chunk(2, 1)
    factors = (gate_up_a, gate_b, gate_up_a, up_b, down_a, down_b)
    parameters = [torch.nn.Parameter(factor.contiguous().clone()) for factor in factors]
    layer.init_lora_weights(*parameters, *map(torch.zeros_like, parameters))

    def step() -> list[Tensor]:
        layer.release_authoritative_optimizer_grads()
        results = [layer.forward(x, ids, weights), *layer.backward(dy)]
        grads: list[Any] = [parameter.grad for parameter in parameters]
        return [*results, grads[1], grads[3], grads[0] + grads[2], grads[5], grads[4]]

    return {
        "forward": lambda: [layer.forward(x, ids, weights, save_for_backward=False)],
        "step": step,
    }


def serve(build: Callable[..., Passes], file: str, parent: Connection) -> None:
    (wants_grads,) = parent.recv()
    try:
        passes = build(*torch.load(file, weights_only=True))
    except (NotImplementedError, ImportError) as reason:
        return parent.send(str(reason))
    run = passes["step" if wants_grads and "step" in passes else "forward"]
    run()  # What is checked is a later call, as what is timed is.
    results = [*run()]
    if len(results) > 1:
        results[3:5] = [torch.cat(results[3:5], 1)]
    torch.save(results, file)
    parent.send(None)
    while True:
        name, num_calls = parent.recv()
        began = time.perf_counter()
        for _ in range(num_calls):
            passes[name]()
        parent.send((time.perf_counter() - began) * 1e3 / num_calls)


if __name__ == "__main__":
    _JOBS: dict[str, Callable[..., Passes]] = {
        "zentorch": zentorch,
        "kt-kernel": kt_kernel,
        "kt-kernel-mxfp4": kt_kernel_mxfp4,
    }
    serve(_JOBS[sys.argv[1]], sys.argv[2], Connection(int(sys.argv[3])))
