"""A stand-in for torch_npu on the CPU that refuses what its documentation forbids.

The schemas and limits are those of the torch_npu 2.11.0 wheel, and for `group_type=2` those of
CANN's aclnnGroupedMatmulV5. Work runs at once, and vector clocks find any two streams that touch
the same memory without an event between them.
"""

import sys
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tileweave_kernels.common.signatures import forget_signatures
from tileweave_kernels.npu import NpuBackend

SCHEMAS = {
    "npu_grouped_matmul": (
        "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
        "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
        "Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None, "
        "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
        "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
        "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, "
        "int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) "
        "-> Tensor[]"
    ),
    "npu_swiglu": "(Tensor self, int dim=-1) -> Tensor",
    "npu_swiglu_backward": "(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    "npu_rms_norm": "(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
}
CUBE_CORES = 20
DEVICE_NAME = "Ascend910B4"
calls = Counter()


def _check_operands(name, *tensors):
    calls[name] += 1
    assert {tensor.dtype for tensor in tensors} in (
        {torch.float32},
        {torch.float16},
        {torch.bfloat16},
    )
    assert all(tensor.numel() for tensor in tensors), "nothing is documented for empty tensors"


def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    [left], [right], counts = x, weight, group_list.tolist()
    _check_operands("npu_grouped_matmul", left, right)
    assert split_item in (2, 3)
    assert (group_list_type, group_list.dtype, group_list.dim()) == (1, torch.int64, 1)
    assert 1 < len(counts) <= 1024
    assert min(counts) >= 0
    return [{0: _by_rows, 2: _by_summed_axis}[group_type](left, right, counts)]


def _by_rows(left, right, counts):
    assert (left.dim(), right.dim(), len(right), len(left)) == (2, 3, len(counts), sum(counts))
    stored = right if right.is_contiguous() else right.mT
    assert left.is_contiguous(), "x cannot be transposed"
    assert stored.is_contiguous()
    assert max(left.shape[-1], stored.shape[-1]) < 65536
    return torch.cat([rows @ w for rows, w in zip(left.split(counts), right, strict=True)])


def _by_summed_axis(left, right, counts):
    assert not DEVICE_NAME.startswith("Ascend310"), "the inference cards group by rows only"
    assert (left.dim(), right.dim(), left.shape[1], len(right)) == (2, 2, sum(counts), sum(counts))
    assert left.T.is_contiguous() > left.is_contiguous(), "x must be transposed"
    assert right.is_contiguous(), "weight cannot be transposed"
    assert max(len(left), right.shape[1]) < 65536
    pairs = zip(left.split(counts, 1), right.split(counts), strict=True)
    return torch.stack([columns @ rows for columns, rows in pairs])


def npu_swiglu(z, dim=-1):
    _check_operands("npu_swiglu", z)
    gate, up = z.float().unflatten(dim, (2, -1)).unbind(-2)
    return (F.silu(gate) * up).to(z.dtype)


def npu_swiglu_backward(grad, z, dim=-1):
    _check_operands("npu_swiglu_backward", grad, z)
    gate, up = z.float().unflatten(dim, (2, -1)).unbind(-2)
    assert grad.shape == gate.shape
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    return torch.cat([grad * (up * slope), grad * F.silu(gate)], dim).to(z.dtype)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    _check_operands("npu_rms_norm", x, gamma)
    assert 2 <= x.dim() <= 8
    assert gamma.shape == x.shape[-1:]
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x * scale * gamma).to(x.dtype), scale


_clocks = defaultdict(Counter)
"""For a stream's id: how many of each stream's accesses have ended before its next."""
_stream_ids = count()


class Stream(torch.Stream):
    """As torch_npu's, it has its own `==` and torch's `!=`, so it is neither to None."""

    def __new__(cls, device=None, stream_id=None):
        stream_id = next(_stream_ids) if stream_id is None else stream_id
        return super().__new__(cls, stream_id=stream_id, device_index=0, device_type=20)

    def __eq__(self, other):
        return isinstance(other, Stream) and super().__eq__(other)

    def __hash__(self):
        return self.stream_id

    @property
    def npu_stream(self):
        return self.stream_id + 1

    def record_event(self):
        return _clocks[self.stream_id].copy()

    def wait_event(self, event):
        _clocks[self.stream_id] |= event

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


COMPUTE = Stream()
_current = [COMPUTE]


@contextmanager
def _on_stream(stream):
    _current.append(stream)
    try:
        yield
    finally:
        _current.pop()


class RaceDetector(TorchDispatchMode):
    """Watches the given tensors' memory, by the range of addresses that each operand spans."""

    def __init__(self, tensors):
        super().__init__()
        self.watched = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.history = defaultdict(list)
        _clocks.clear()

    def touch(self, name, tensor, writing):
        if not tensor.numel() or tensor.untyped_storage().data_ptr() not in self.watched:
            return
        span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        start, stream = tensor.data_ptr(), _current[-1].stream_id
        stop = start + (span + 1) * tensor.element_size()
        for other in self.history.keys() - {stream}:
            for earlier, wrote, first, last in self.history[other][_clocks[stream][other] :]:
                meet = (wrote or writing) and first < stop and start < last
                assert not meet, f"{name} races with {earlier}"
        self.history[stream].append((name, writing, start, stop))
        _clocks[stream][stream] = len(self.history[stream])

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = str(func)
        calls[name, "compute" if _current[-1] == COMPUTE else "communication"] += 1
        values = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        for argument in () if func.is_view else func._schema.arguments:
            writing = argument.is_write or ("alltoall" in name and argument.name == "output")
            for leaf in tree_leaves(values.get(argument.name)):
                if isinstance(leaf, torch.Tensor):
                    self.touch(name, leaf, writing)
        return func(*args, **kwargs)


_library = torch.library.Library("npu_double", "DEF")
for _name, _schema in SCHEMAS.items():
    _library.define(_name + _schema)
    _library.impl(_name, globals()[_name], "CPU")

TORCH_NPU = SimpleNamespace(
    **{name: getattr(torch.ops.npu_double, name) for name in SCHEMAS},
    get_npu_format=lambda tensor: getattr(tensor, "npu_format", 2),
    npu=SimpleNamespace(
        Stream=Stream,
        stream=_on_stream,
        current_stream=lambda device=None: Stream(stream_id=_current[-1].stream_id),
        get_device_name=lambda index=None: DEVICE_NAME,
        device=lambda index: nullcontext([None][index]),
        is_current_stream_capturing=lambda: False,
        current_device=lambda: 0,
        get_device_limit=lambda index: [
            {"cube_core_num": CUBE_CORES, "vector_core_num": 2 * CUBE_CORES}
        ][index],
    ),
)


@contextmanager
def npu_on_cpu():
    """Lets `backend="npu"` take CPU tensors. Yields the MoE plans that it has run."""
    calls.clear()
    sys.modules["torch_npu"] = TORCH_NPU
    from tileweave_kernels.npu.moe.launch import NpuMoe

    plans, run = [], NpuMoe.run

    def watched_run(self, state):
        plans.append(state.plan)
        with RaceDetector(state.buffers.values()) as detector:
            for name, tensor in state.buffers.items():
                detector.touch(f"making {name}", tensor, writing=True)
            run(self, state)
            for name, tensor in state.buffers.items():
                detector.touch(f"freeing {name}", tensor, writing=True)

    try:
        with (
            patch.object(NpuBackend, "device_type", "cpu"),
            patch.object(NpuMoe, "run", watched_run),
        ):
            yield plans
    finally:
        del sys.modules["torch_npu"]
        forget_signatures()
