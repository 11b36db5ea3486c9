"""Every call into torch_npu but its streams, each kept within its documented limits."""

import torch
import torch_npu
from torch import Tensor

from tileweave_kernels.torch.moe import activation as plain
from tileweave_plan.moe import Activation

MOST_GROUPS = 1024
_INNER_AXIS_LIMIT = 65536
_BY_ROWS, _BY_SUMMED_AXIS = 0, 2


def num_cube_cores(device: torch.device) -> int:
    """Those that this process may use, which `torch.npu.set_device_limit` can lower."""
    index = torch_npu.npu.current_device() if device.index is None else device.index
    return torch_npu.npu.get_device_limit(index)["cube_core_num"]


def can_group(left: Tensor, right: Tensor) -> bool:
    """Whether `grouped_matmul` takes these. It reads a weight as it is stored or transposed."""
    stored = right if right.is_contiguous() else right.mT
    inner = max(left.shape[-1], stored.shape[-1])
    return 1 < len(right) <= MOST_GROUPS and stored.is_contiguous() and inner < _INNER_AXIS_LIMIT


def grouped_matmul(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    """[M, K] by [G, K, N]. `counts`, int64 [G] on the device, deals out all M rows."""
    return _grouped(left.contiguous(), right, counts, _BY_ROWS)


def can_group_sums(left: Tensor, right: Tensor, counts: Tensor) -> bool:
    """Whether `grouped_sums` takes these. Atlas A2, A3 and Ascend 950 have it, and the inference
    cards do not. It must find `left` transposed, which an axis of one entry would not show."""
    sizes = (*left.shape, len(counts))
    fits = min(sizes) > 1 and max(left.shape[1], right.shape[1]) < _INNER_AXIS_LIMIT
    return fits and not torch_npu.npu.get_device_name().startswith("Ascend310")


def grouped_sums(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    """[G, M, N]: for each group's rows, [K, M] transposed by [K, N]. Zeros for a group of none."""
    return _grouped(left.contiguous().T, right.contiguous(), counts, _BY_SUMMED_AXIS)


def _grouped(left: Tensor, right: Tensor, counts: Tensor, axis: int) -> Tensor:
    return torch_npu.npu_grouped_matmul(
        [left], [right], group_list=counts, split_item=3, group_type=axis, group_list_type=1
    )[0]


def _clamped(z: Tensor, limit: float) -> Tensor:
    """torch_npu's SwiGLU has no clamp. This one is in FP32, where the limit is not rounded."""
    gate, up = z.float().chunk(2, 1)
    return torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], 1)


def activate(z: Tensor, activation: Activation) -> Tensor:
    limit = activation.limit
    if activation != Activation(limit=limit):
        return plain.activate(plain.gate_and_up(z, activation), activation)
    return torch_npu.npu_swiglu(z if limit is None else _clamped(z, limit), dim=-1)


def activation_grad(da: Tensor, z: Tensor, activation: Activation) -> Tensor:
    if activation != Activation(limit=activation.limit):
        dz = plain.activation_grad(da, plain.gate_and_up(z, activation), activation)
        return plain.joined(dz, activation)
    if activation.limit is None:
        return torch_npu.npu_swiglu_backward(da, z, dim=-1)
    clamped = _clamped(z, activation.limit)
    dz = torch_npu.npu_swiglu_backward(da.float(), clamped, dim=-1)
    return dz.masked_fill_(clamped != z.float(), 0)


def rms_norm(rows: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and one over each row's RMS. The operator wants one dtype for both inputs."""
    if weight.dtype != rows.dtype:
        rows, weight = rows.float(), weight.float()
    result, scale = torch_npu.npu_rms_norm(rows, weight, epsilon=eps)
    return result, scale.flatten()
