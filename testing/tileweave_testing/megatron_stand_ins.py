"""What Megatron needs of Transformer Engine, DeepEP and CUDA graphs, for CPU ranks.

Each keeps the protocol of the real thing towards Megatron, whose own code then calls the experts.
"""

from collections import deque
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from megatron.core.activation_policy.offload import fine_grained_activation_offload as offload
from megatron.core.extensions import transformer_engine
from megatron.core.models.hybrid import shortcut_block
from megatron.core.tensor_parallel import (
    checkpoint,
    gather_from_sequence_parallel_region,
    get_cuda_rng_tracker,
    get_expert_parallel_rng_tracker_name,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.transformer import cuda_graphs, transformer_block
from megatron.core.transformer.moe import experts, moe_layer, token_dispatcher
from torch.distributed.device_mesh import DeviceMesh

from tileweave_recipes.trainers.megatron.layers import rms_norm


class GroupedLinear(torch.nn.Module):
    """Transformer Engine's: it draws each shard in turn, in place, and may delay its gradients."""

    def __init__(
        self,
        count,
        inputs,
        outputs,
        *,
        config,
        init_method,
        bias,
        skip_bias_add,
        tp_comm_buffer_name,
        **_,
    ):
        super().__init__()
        self.delays = (
            config.delay_wgrad_compute or config.overlap_dispatch_backward_with_experts_wgrad
        )
        self.waiting, self.hooks, self.skip_bias_add = deque(), [], skip_bias_add
        shape, axis = [outputs, inputs], int(tp_comm_buffer_name == "fc2")
        shape[axis] //= config.expert_tensor_parallel_size
        for index in range(count):
            weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
            self.register_parameter(f"weight{index}", weight)
            if bias:
                self.register_parameter(
                    f"bias{index}", torch.nn.Parameter(weight.new_zeros(shape[0]))
                )
            with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
                init_method(weight)
        for parameter in self.parameters():
            parameter.allreduce = config.expert_model_parallel_size == 1
            parameter.skip_backward_post_hook = self.delays

    def each(self, kind):
        return [value for name, value in self.named_parameters() if name.startswith(kind)]

    def forward(self, rows, counts):
        biases = self.each("bias")
        added = [biases] if biases and not self.skip_bias_add else []
        operands = [self.each("weight"), *added]
        if self.delays:
            operands = [[value.detach() for value in each] for each in operands]
        out = torch.cat([*map(F.linear, rows.split(counts), *operands)])
        out = _Delay.apply(out, rows.detach(), counts, self) if self.delays else out
        return out, biases if biases and self.skip_bias_add else None

    def need_backward_dw(self):
        return self.delays

    @torch.no_grad()
    def backward_dw(self):
        if self.delays:
            inputs, grads = self.waiting.popleft()
            for weight, x, dy in zip(self.each("weight"), inputs, grads, strict=True):
                weight.grad = dy.T @ x
            for bias, dy in zip(
                () if self.skip_bias_add else self.each("bias"), grads, strict=False
            ):
                bias.grad = dy.sum(0)
            self._trigger_wgrad_accumulation_and_reduce_hooks()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook):
        self.hooks.append(hook)

    def _trigger_wgrad_accumulation_and_reduce_hooks(self):
        for hook in self.hooks:
            hook()


for _name in ("TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear"):
    setattr(transformer_engine, _name, getattr(transformer_engine, _name) or GroupedLinear)


class _Delay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out, rows, counts, linear):
        ctx.save_for_backward(rows)
        ctx.counts, ctx.linear = counts, linear
        return out.clone()

    @staticmethod
    def backward(ctx, dy):
        ctx.linear.waiting.append([t.split(ctx.counts) for t in (*ctx.saved_tensors, dy)])
        return dy, None, None, None


class _Linear(torch.nn.Linear):
    def __init__(self, inputs, outputs, *, config, **_):
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)

    def forward(self, x):
        return super().forward(x), None


class FinalNorm:
    """A stack would take a plain function for the norm itself."""

    def __new__(cls, **keywords):
        return rms_norm(**keywords)


def _checkpoint(function, distribute, get_tracker, tp_group, *args):
    return checkpoint(function, distribute, *args)


@contextmanager
def engine_layers():
    """The padding layers are only built: the tests' routers pad."""
    padding = dict.fromkeys(("Fp8Padding", "Fp8Unpadding"), lambda *_, **__: torch.nn.Module())
    with (
        patch.multiple(moe_layer, HAVE_TE=True, TELinear=_Linear),
        patch.multiple(experts, HAVE_TE=True, **padding),
        patch.object(transformer_engine, "set_save_original_input"),
        patch.object(transformer_engine, "te_checkpoint", _checkpoint),
        patch.object(shortcut_block, "TENorm", FinalNorm),
    ):
        yield


def _gathered(group, *tensors):
    return [gather_from_sequence_parallel_region(tensor, group=group) for tensor in tensors]


def _summed(rows, tokens, num_tokens, group):
    total = rows.new_zeros(num_tokens, rows.shape[1]).index_add(0, tokens, rows)
    return reduce_scatter_to_sequence_parallel_region(total, group=group)


def _deepep_dispatch(x, ids, probs, num_experts, group, **_):
    """A token arrives once, with local ids and -1 for the others. The counts are on the host."""
    (x, ids, probs), num_local = _gathered(group, x, ids, probs), num_experts // group.size()
    ids = ids - group.rank() * num_local
    is_here = (ids >= 0) & (ids < num_local)
    tokens, counts = is_here.any(1).nonzero()[:, 0], ids[is_here].bincount(minlength=num_local)
    routes = ids.where(is_here, -1)[tokens], (probs * is_here)[tokens]
    return x[tokens], *routes, counts, (tokens, len(x))


def _hybridep_dispatch(
    x, routing_map, probs, group, num_local_experts, num_permuted_tokens, pad_multiple, **_
):
    """Rows arrive sorted, each expert's padded with zeros. Up to a budget, anything follows."""
    local = slice(group.rank() * num_local_experts, (group.rank() + 1) * num_local_experts)
    x, routing_map, probs = _gathered(group, x, routing_map.int(), probs)
    owners, tokens = routing_map[:, local].T.nonzero().T
    counts = owners.bincount(minlength=num_local_experts)
    gaps = -counts % (pad_multiple or 1)
    places, used = torch.arange(len(tokens)) + (gaps.cumsum(0) - gaps)[owners], sum(counts + gaps)

    def placed(values):
        rows = values.new_zeros(num_permuted_tokens or used, *values.shape[1:])
        rows[used:] = torch.nan
        return rows.index_copy(0, places, values)

    weights = placed(probs[:, local][tokens, owners])
    handle = (places, tokens, len(x), group, torch.zeros(1))
    return placed(x[tokens]), weights, None, (counts + gaps).int(), handle


def _hybridep_combine(x, handle, **_):
    return _summed(x[handle[0]], *handle[1:4])


def deep_ep():
    return patch.multiple(
        token_dispatcher,
        set_deepep_num_sms=lambda count: None,
        fused_dispatch=_deepep_dispatch,
        fused_combine=lambda x, group, handle, **_: (_summed(x, *handle, group), None),
        hybrid_ep_dispatch=_hybridep_dispatch,
        hybrid_ep_combine=_hybridep_combine,
    )


@contextmanager
def offloading():
    """Megatron's own offloading, which copies and frees CPU tensors as it would a GPU's.

    Yields the shapes of those that it has moved.
    """
    handler, shapes = offload.ChunkOffloadHandler, []

    def note(self, tensor, *args, move=handler.offload, **keywords):
        shapes.append(tuple(tensor.shape))
        return move(self, tensor, *args, **keywords)

    class WholeLayers(torch.autograd.graph.saved_tensors_hooks):
        """Transformer Engine's, for `cpu_offloading`. Its commit is an autograd function."""

        inside_context = False  # Or Megatron's local linear layers would refuse to run.

        def __init__(self):
            super().__init__(self.move, lambda tensor: tensor)

        def move(self, tensor):
            if isinstance(tensor, torch.nn.Parameter):
                return tensor
            shapes.append(tuple(tensor.shape))
            return tensor.detach().clone()

    def whole_layers(enabled, *_):
        return (WholeLayers(), torch.clone) if enabled else (nullcontext(), None)

    is_activation = staticmethod(lambda tensor: not isinstance(tensor, torch.nn.Parameter))
    with (
        patch.multiple(handler, _can_manage_tensor_for_offload=is_activation, offload=note),
        patch.object(transformer_block, "get_cpu_offload_context", whole_layers),
        patch.object(offload.PipelineOffloadManager, "OFFLOAD_MGR", None),
        patch.object(transformer_engine, "cpu_offload", SimpleNamespace(), create=True),
    ):
        yield shapes


class _TorchWith:
    def __init__(self, device):
        self.device = lambda *_: device

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def fsdp_on_cpu():
    """Both versions of Megatron's FSDP name a CUDA device, for buffers, meshes or only streams."""

    def mesh(group, device_type, *args, make=DeviceMesh.from_group, **keywords):
        return make(group, "cpu", *args, **keywords)

    devices = {
        "mcore_adapter_v1": torch.device("cpu"),
        "src.megatron_fsdp.megatron_fsdp": torch.device("cpu"),
        "src.megatron_fsdp.experimental.context": SimpleNamespace(type="cuda"),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(DeviceMesh, "from_group", staticmethod(mesh)))
        for name, device in devices.items():
            module = import_module(f"megatron.core.distributed.fsdp.{name}")
            stack.enter_context(patch.object(module, "torch", _TorchWith(device)))
        yield


class _Graph(torch.autograd.Function):
    """As a graphed callable: the gradients come from `autograd.grad`, over every parameter."""

    @staticmethod
    def forward(ctx, function, x, *parameters):
        ctx.inputs = (x.detach().requires_grad_(), *parameters)
        with torch.enable_grad(), _capturing():
            ctx.outputs = function(ctx.inputs[0])
        assert all(isinstance(output, torch.Tensor) for output in ctx.outputs)
        return tuple(output.detach().clone() for output in ctx.outputs)

    @staticmethod
    def backward(ctx, *grads):
        pairs = [pair for pair in zip(ctx.outputs, grads, strict=True) if pair[0].requires_grad]
        outputs, grads = zip(*pairs, strict=True)
        with _capturing():
            return None, *torch.autograd.grad(outputs, ctx.inputs, grads, allow_unused=True)


def _capturing():
    return patch.object(cuda_graphs, "_IS_GRAPH_CAPTURING", True)


def _visit(module, inputs, output):
    """Transformer Engine hooks every module of a layer while it warms a graph up."""


_visit.__module__ = "transformer_engine.pytorch.graph"


def graph_layers(model):
    """Has each layer take Megatron's way through a replay of Transformer Engine's graphs."""

    def replay(layer, x, **keywords):
        assert isinstance(x, torch.Tensor)
        parts = torch.nn.ModuleList(layer._get_submodules_under_cudagraphs())
        for module in parts.modules():  # Megatron's manual hooks.
            for hook in module._forward_pre_hooks.values():
                hook(module)
        given = {k: v for k, v in keywords.items() if v is not None or k == "attention_mask"}
        capture = partial(layer._te_cuda_graph_capture, **given)
        with ExitStack() as hooks:
            for module in layer.modules():
                hooks.enter_context(module.register_forward_hook(_visit))
            return _Graph.apply(capture, x, *parts.parameters())

    if model.config.cuda_graph_impl != "transformer_engine":
        return
    stacks = [model.decoder]
    if model.config.enable_mhc_connections and hasattr(model, "mtp"):
        stacks += [layer.mtp_model_layer for layer in model.mtp.layers]
    for layer in (layer for stack in stacks for layer in stack.layers):
        if layer.is_graphable_for_scope(model.config.cuda_graph_modules):
            layer.te_cuda_graphs = [None]
            layer._te_cuda_graph_replay_graph = partial(replay, layer)


class _LocalGraphs(cuda_graphs.CudaGraphManager):
    """Megatron's own CudaGraphManager: a layer's whole forward, from a tensor to a tensor."""

    def __init__(self, config, *_, **__):
        torch.nn.Module.__init__(self)

    def __call__(self, layer, args, keywords):
        x, *others = args or [keywords.pop("hidden_states")]
        assert isinstance(x, torch.Tensor)
        (y,) = _Graph.apply(
            lambda x: layer.forward(x, *others, **keywords)[:1], x, *layer.parameters()
        )
        return y, None


@contextmanager
def all_stand_ins():
    graphs = patch.object(cuda_graphs, "CudaGraphManager", _LocalGraphs)
    with engine_layers(), deep_ep(), graphs, offloading() as moved:
        yield moved
