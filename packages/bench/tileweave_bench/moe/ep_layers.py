"""One dropless MoE layer over all ranks, as Tileweave, Megatron-Core and DeepSpeed build it.

Each routes in FP32, by a softmax over the K largest logits, or over all of them if K is 1.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import tileweave


class Weights(NamedTuple):
    router: Tensor
    gate_up: Tensor
    """This rank's experts, in the "EOI" layout, as is `down`."""
    down: Tensor
    top_k: int


class Layer(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    """From [T, H] to [T, H]."""
    parameters: list[Tensor]


def tileweave_layer(weights: Weights, transport: str, launch: str = "auto") -> Layer:
    router, experts = weights.router.clone().requires_grad_(), (weights.gate_up, weights.down)

    def forward(x: Tensor) -> Tensor:
        logits = F.linear(x.float(), router.float())
        if weights.top_k == 1:
            chances, ids = logits.softmax(1).topk(1)
        else:
            largest, ids = logits.topk(weights.top_k)
            chances = largest.softmax(1)
        group = dist.group.WORLD
        return tileweave.mega_moe(
            x, ids, chances, *experts, ep_group=group, transport=transport, launch=launch
        )

    return Layer(forward, [router, *experts])


def _megatron_layer(weights: Weights) -> Layer:
    """With Transformer Engine's grouped matmuls where that is installed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Megatron lists every optional package that it lacks.
        from megatron.core import parallel_state
        from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
        from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
        from megatron.core.transformer import TransformerConfig

        from tileweave_megatron import cpu
        from tileweave_recipes.trainers.megatron import has_transformer_engine

    router, (_, hidden_size, width) = weights.router, weights.down.shape
    grouped = router.is_cuda and has_transformer_engine()
    if router.is_cpu:
        cpu.enable(force=True)
        torch.compiler.set_stance("default")  # That turned off Megatron's compiled SwiGLU.
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=hidden_size,
        num_attention_heads=1,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        num_moe_experts=len(router),
        moe_ffn_hidden_size=width,
        moe_router_topk=weights.top_k,
        moe_router_pre_softmax=weights.top_k == 1,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=grouped,
        moe_permute_fusion=grouped,
        expert_model_parallel_size=dist.get_world_size(),
        perform_initialization=False,
        params_dtype=router.dtype,
        bf16=router.dtype == torch.bfloat16,
        fp16=router.dtype == torch.float16,
    )
    build = get_moe_module_spec(use_te=grouped, num_experts=len(router), moe_grouped_gemm=grouped)
    layer = build(config=config, layer_number=1).to(router.device)
    layer.router.weight.data.copy_(router)
    for name, stack in (("linear_fc1", weights.gate_up), ("linear_fc2", weights.down)):
        matrices = [matrix for key, matrix in layer.experts.named_parameters() if name in key]
        for matrix, values in zip(matrices, stack.detach(), strict=True):
            matrix.data.copy_(values)
    return Layer(lambda x: layer(x[:, None])[0].squeeze(1), list(layer.parameters()))


class _SwiGlu(nn.Module):
    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_up = nn.Linear(hidden_size, 2 * width, bias=False)
        self.down = nn.Linear(width, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def _deepspeed_layer(weights: Weights) -> Layer:
    import deepspeed
    from deepspeed.moe.layer import MoE

    from tileweave_deepspeed import cpu

    cpu.enable()
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    router, (_, hidden_size, width) = weights.router, weights.down.shape
    layer = MoE(
        hidden_size,
        _SwiGlu(hidden_size, width),
        len(router),
        ep_size=dist.get_world_size(),
        k=weights.top_k,
        min_capacity=0,
        drop_tokens=False,
        use_rts=False,
        top2_2nd_expert_sampling=False,
    ).to(router.device, router.dtype)
    layer.set_deepspeed_parallelism()
    layer.deepspeed_moe.gate.wg.weight.data.copy_(router)
    for number, expert in enumerate(layer.deepspeed_moe.experts.deepspeed_experts):
        expert.gate_up.weight.data.copy_(weights.gate_up[number].detach())
        expert.down.weight.data.copy_(weights.down[number].detach())
    return Layer(lambda x: layer(x)[0], list(layer.parameters()))


STOCK = {
    "megatron": ("megatron-core", _megatron_layer),
    "deepspeed": ("deepspeed", _deepspeed_layer),
}
"""The package that each stock layer needs, and how to build it."""
