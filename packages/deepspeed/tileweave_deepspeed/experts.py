"""Finds out, by running it, what an expert module computes.

H is the hidden size and I the expert's width.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from tileweave import Activation
from tileweave_adapters.activations import CONSTANTS, candidates
from tileweave_adapters.modules import why_hooked, why_quantised
from tileweave_kernels.reference.moe import activation_reference

# The large rows reach any clamp, and the small ones tell SiLU from its look-alikes.
_PROBE_SCALES = (0.5, 1.0, 1.0, 2.0, 8.0, 64.0, 4096.0)
_FP32_TOLERANCE, _TF32_TOLERANCE = 2e-5, 1e-3


@dataclass(frozen=True)
class ExpertLayout:
    """The names of an expert's parameters, and what it computes with them."""

    matrices: tuple[str, ...]
    """Gate, up and down; or the whole first projection, and down."""
    biases: tuple[str | None, ...]
    """That of each matrix, if it has one."""
    up_first: bool = False
    activation: Activation | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.matrices, *filter(None, self.biases))

    def arguments(self, stacks: Mapping[str, Tensor]) -> dict[str, Any]:
        """For `mega_moe`, from the experts' stacked parameters."""
        *first, down = (stacks[name] for name in self.matrices)
        *biases, down_bias = (stacks[name] if name else None for name in self.biases)
        bias, *others = biases
        if others and any(self.biases[:-1]):
            zeros = first[0].new_zeros(first[0].shape[:2])
            bias = torch.cat([zeros if each is None else each for each in biases], 1)
        if self.up_first:
            first = [*first[0].chunk(2, 1)][::-1]
            bias = None if bias is None else bias.roll(bias.shape[1] // 2, 1)
        return {
            "gate_up_weight": first[0] if len(first) == 1 else tuple(first),
            "down_weight": down,
            "gate_up_bias": bias,
            "down_bias": down_bias,
            "activation": self.activation,
        }

    def trials(
        self, expert: nn.Module, x: Tensor, weights: Mapping[str, Tensor]
    ) -> Iterator[tuple["ExpertLayout", Tensor]]:
        """This layout with each activation that the expert may have, and its output."""
        given = self.arguments({name: weight[None] for name, weight in weights.items()})
        first, (down,) = given["gate_up_weight"], given["down_weight"]
        is_pair = isinstance(first, tuple)
        z = torch.cat([functional.linear(x, m[0]) for m in (first if is_pair else [first])], -1)
        z = z if given["gate_up_bias"] is None else z + given["gate_up_bias"]
        for activation in candidates(expert, gated=z.shape[-1] != down.shape[1]):
            if not (is_pair and activation.interleaved):
                y = functional.linear(activation_reference(z, activation), down)
                y = y if given["down_bias"] is None else y + given["down_bias"]
                yield replace(self, activation=activation), y


def why_wrapped(experts: nn.Module) -> str | None:
    """What another library has put around a part of the experts, which a probe would set off."""
    for module in experts.modules():
        kind = type(module)
        if kind.__module__.startswith("peft.") or parametrize.is_parametrized(module):
            return f"an expert holds a {kind.__module__}.{kind.__name__}"
        if "forward" in vars(module):
            return "an expert has a replaced forward"
        if reason := why_hooked("an expert", module):
            return reason
    return None


def probe_experts(
    experts: nn.ModuleList, hidden_size: int, may_be_sharded: bool
) -> tuple[ExpertLayout, int]:
    """What all `experts` compute, and the number of ranks that each is sharded over.

    The experts run on probe weights, so their own values and the random state do not matter.
    """
    first = experts[0]
    shapes = _weight_shapes(first)
    layouts = list(_possible_layouts(shapes, hidden_size))
    if not layouts:
        raise _refusal(
            first,
            f"its weights {shapes} are not down [H, I] after gate [I, H] and up [I, H], or after "
            f"one [2I, H] or [I, H], each with or without a bias, with H = {hidden_size}",
        )
    x, weights = _probe(shapes, hidden_size, next(first.parameters()).device)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        output = _run(first, x, weights)
        for expert in experts[1:]:
            if _weight_shapes(expert) != shapes or not _close(_run(expert, x, weights), output):
                raise _refusal(expert, "it computes another function than the layer's first expert")
        for layout, expected in (trial for f in layouts for trial in f.trials(first, x, weights)):
            # Every rank has the same probe weights, so a sum over shards is a multiple of one.
            ratio = (output.norm() / expected.norm()).nan_to_num().item()
            num_shards = max(round(ratio), 1) if may_be_sharded else 1
            if _close(output, num_shards * expected):
                return layout, num_shards
    raise _refusal(
        first,
        f"on a test input, its {_parts_of(first)} compute none of Tileweave's activations, or "
        f"scale or clamp differently; their {CONSTANTS}",
    )


def _refusal(expert: nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"expert={type(expert).__name__} cannot run on MegaMoe: {reason}. "
        "Keep deepspeed.moe.layer.MoE for this layer."
    )


def _parts_of(expert: nn.Module) -> str:
    return " and ".join(dict.fromkeys(type(module).__name__ for module in expert.modules()))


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
        if weight.ndim not in (1, 2):
            raise _refusal(expert, f"its parameter {name} is neither a matrix nor a bias")
        if reason := why_quantised(f"its weight {name}", weight):
            raise _refusal(expert, reason)
    return {name: tuple(weight.shape) for name, weight in expert.named_parameters()}


def _possible_layouts(
    shapes: dict[str, tuple[int, ...]], hidden_size: int
) -> Iterator[ExpertLayout]:
    matrices, vectors = ([name for name in shapes if len(shapes[name]) == n] for n in (2, 1))
    if len(matrices) not in (2, 3) or len(vectors) > len(matrices):
        return
    for order in permutations(matrices):
        *first, (rows, width) = (shapes[name] for name in order)
        is_fused = first == [(2 * width, hidden_size)]
        if rows != hidden_size or not (is_fused or {*first} == {(width, hidden_size)}):
            continue
        for biases in dict.fromkeys(
            permutations([*vectors, *[None] * (len(order) - len(vectors))])
        ):
            if all(not b or shapes[b] == shapes[m][:1] for m, b in zip(order, biases, strict=True)):
                yield from (
                    ExpertLayout(order, biases, up_first)
                    for up_first in (False, True)[: 1 + is_fused]
                )


def _probe(
    shapes: dict[str, tuple[int, ...]], hidden_size: int, device: torch.device
) -> tuple[Tensor, dict[str, Tensor]]:
    device = torch.device("cpu") if device.type == "meta" else device
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    # DeepSpeed calls an expert with [ranks, 1, capacity, H].
    x = random(1, 1, len(_PROBE_SCALES), hidden_size)
    weights = {
        name: random(*shape).mul_(shape[-1] ** -0.5 if shape[1:] else 0.5)
        for name, shape in shapes.items()
    }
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
