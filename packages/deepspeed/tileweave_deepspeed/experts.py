"""Finds out, by running it, which SwiGLU an expert module computes.

H is the hidden size and I the expert's width.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from tileweave_adapters.modules import why_not_plain, why_quantised
from tileweave_adapters.swiglu import LIMIT_ATTRIBUTES, possible_limits, swiglu

# The large rows reach any clamp, and the small ones tell SiLU from its look-alikes.
_PROBE_SCALES = (0.5, 1.0, 1.0, 2.0, 8.0, 64.0, 4096.0)
_FP32_TOLERANCE, _TF32_TOLERANCE = 2e-5, 1e-3


@dataclass(frozen=True)
class SwiGlu:
    """The parameter names of an expert's projections. `gate` equals `up` if they are fused."""

    gate: str
    up: str
    down: str
    up_first: bool = False
    limit: float | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.gate, self.up, self.down)))

    def gate_up(self, weights: Mapping[str, Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        """The first projection as `mega_moe` takes it: fused with the gate first, or a pair."""
        if self.gate != self.up:
            return weights[self.gate], weights[self.up]
        if self.up_first:
            up, gate = weights[self.gate].chunk(2, dim=-2)
            return gate, up
        return weights[self.gate]

    def __call__(self, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        gate_up = self.gate_up(weights)
        halves = gate_up if isinstance(gate_up, tuple) else gate_up.chunk(2)
        gate, up = (functional.linear(x, half) for half in halves)
        return functional.linear(swiglu(gate, up, self.limit), weights[self.down])


def why_wrapped(experts: nn.Module) -> str | None:
    """What another library has put around a part of the experts, which a probe would set off."""
    for module in experts.modules():
        kind = type(module)
        if kind.__module__.startswith("peft.") or parametrize.is_parametrized(module):
            return f"an expert holds a {kind.__module__}.{kind.__name__}"
        if reason := why_not_plain("an expert", module, kind):
            return reason
    return None


def recognise(experts: nn.ModuleList, hidden_size: int, may_be_sharded: bool) -> tuple[SwiGlu, int]:
    """The SwiGLU that all `experts` compute, and the number of ranks that each is sharded over.

    The experts run on probe weights, so their own values and the random state do not matter.
    """
    first = experts[0]
    shapes = _weight_shapes(first)
    forms = list(_possible_forms(first, shapes, hidden_size))
    if not forms:
        raise _refusal(
            first,
            f"its weights {shapes} are neither gate [I, H], up [I, H] and down [H, I] nor fused "
            f"gate and up [2I, H] and down [H, I], with H = {hidden_size}",
        )
    x, weights = _probe(shapes, hidden_size, next(first.parameters()).device)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        output = _run(first, x, weights)
        for expert in experts[1:]:
            if _weight_shapes(expert) != shapes or not _close(_run(expert, x, weights), output):
                raise _refusal(expert, "it computes another function than the layer's first expert")
        for form in forms:
            expected = form(x, weights)
            # Every rank has the same probe weights, so a sum over shards is a multiple of one.
            ratio = (output.norm() / expected.norm()).nan_to_num().item()
            num_shards = max(round(ratio), 1) if may_be_sharded else 1
            if _close(output, num_shards * expected):
                return form, num_shards
    raise _refusal(
        first,
        "on a test input it does not compute down(silu(gate(x)) * up(x)). Its activation, scale or "
        f"clamp differs (a clamp's limit is read from an attribute in {LIMIT_ATTRIBUTES})",
    )


def _refusal(expert: nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"expert={type(expert).__name__} cannot run on MegaMoe: {reason}. "
        "Use a SwiGLU expert without bias, or keep deepspeed.moe.layer.MoE for this layer."
    )


def _weight_shapes(expert: nn.Module) -> dict[str, tuple[int, ...]]:
    for name, module in expert.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0:
            raise _refusal(expert, f"it applies dropout ({name}, p={module.p})")
    for name, weight in expert.named_parameters():
        if hasattr(weight, "ds_id"):
            raise ValueError(
                f"the expert weight {name} is partitioned by ZeRO-3, which DeepSpeed's MoE layer "
                "does not support. Use ZeRO 0 to 2, or AutoEP with replace_autoep."
            )
        if weight.ndim != 2:
            raise _refusal(expert, f"its parameter {name} is a bias or a scale, not a matrix")
        if reason := why_quantised(f"its weight {name}", weight):
            raise _refusal(expert, reason)
    return {name: tuple(weight.shape) for name, weight in expert.named_parameters()}


def _possible_forms(
    expert: nn.Module, shapes: dict[str, tuple[int, ...]], hidden_size: int
) -> Iterator[SwiGlu]:
    if len(shapes) not in (2, 3):
        return
    for names in permutations(shapes):
        gate, up, down = names if len(names) == 3 else (names[0], *names)
        rows, width = shapes[down]
        first_shape = (2 * width if gate == up else width, hidden_size)
        if rows == hidden_size and shapes[gate] == shapes[up] == first_shape:
            for limit in possible_limits(expert):
                yield SwiGlu(gate, up, down, limit=limit)
                if gate == up:
                    yield SwiGlu(gate, up, down, up_first=True, limit=limit)


def _probe(
    shapes: dict[str, tuple[int, ...]], hidden_size: int, device: torch.device
) -> tuple[Tensor, dict[str, Tensor]]:
    device = torch.device("cpu") if device.type == "meta" else device
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    # DeepSpeed calls an expert with [ranks, 1, capacity, H].
    x = random(1, 1, len(_PROBE_SCALES), hidden_size)
    weights = {name: random(*shape).mul_(shape[1] ** -0.5) for name, shape in shapes.items()}
    return x * x.new_tensor(_PROBE_SCALES)[:, None], weights


def _run(expert: nn.Module, x: Tensor, weights: dict[str, Tensor]) -> Tensor:
    """Runs in training mode, where dropout and noise show."""
    modes = {module: module.training for module in expert.modules()}
    devices = [] if x.device.type == "cpu" else [x.device]
    try:
        with torch.random.fork_rng(devices, device_type=x.device.type):
            output = torch.func.functional_call(expert.train(), weights, (x.clone(),))
    except Exception as error:
        raise _refusal(expert, f"it failed on an FP32 test input ({error})") from error
    finally:
        for module, mode in modes.items():
            module.training = mode
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, Tensor) or output.shape != x.shape:
        raise _refusal(expert, "it does not return a tensor of its input's shape")
    return output


def _close(actual: Tensor, expected: Tensor) -> bool:
    backends: Any = torch.backends
    matmuls = {"cpu": backends.mkldnn.matmul, "cuda": backends.cuda.matmul}
    precision = getattr(matmuls.get(actual.device.type), "fp32_precision", "unknown")
    tolerance = _FP32_TOLERANCE if precision in ("none", "ieee") else _TF32_TOLERANCE
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())
