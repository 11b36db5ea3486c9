"""Random MoE problems, and their results as named tensors."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from tileweave import Activation, DelayedGrads, Lora, Packed, grouped_experts, mega_moe
from tileweave_kernels.common.moe import GRADS, STACKS
from tileweave_kernels.common.step import random_step
from tileweave_kernels.reference.fp8 import fp8_reference
from tileweave_kernels.reference.moe import moe_reference
from tileweave_testing.accuracy import assert_matches

KINDS = {
    "gpt-oss": {
        "activation": Activation(limit=1.5, alpha=1.702, offset=1, interleaved=True),
        "biases": (True, True),
        "layout": "EIO",
    },
    "ungated": {"activation": Activation("gelu"), "biases": (True, True), "ranks": (0, 3)},
    "lora": {"ranks": (5, 8)},
}
"""Keywords of `moe_case` that between them reach every op and every layout of z."""
EVERYTHING = KINDS["gpt-oss"] | KINDS["lora"]


def activation_of(activation, limit):
    activation = Activation(activation) if isinstance(activation, str) else activation
    return activation if limit is None else replace(activation, limit=limit)


@dataclass(frozen=True)
class MoeCase:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    experts: tuple
    dy: torch.Tensor
    layout: str = "EOI"
    limit: float | None = None
    activation: Activation | str = "swiglu"
    added: tuple = ()
    """The names of the last of `experts`, which are biases and factors."""
    frozen: tuple = ()
    """The names of the gradients that are not wanted."""
    fp8: str | None = None

    @property
    def names(self):
        """Of the leaves' gradients."""
        weights = ("w1",) if len(self.experts) - len(self.added) == 2 else ("gate", "up")
        return [f"d{name}" for name in ("x", "weights", *weights, "w2", *self.added)]

    def arguments(self, experts):
        """The weights, and the keywords, that say these tensors to `mega_moe`."""
        *gate_up, down = experts[: len(experts) - len(self.added)]
        added = dict(zip(self.added, experts[len(gate_up) + 1 :], strict=True))
        keywords = {name: added[name] for name in ("gate_up_bias", "down_bias") if name in added}
        lora = [
            Lora(added[f"a{n}"], added[f"b{n}"], scale) if f"a{n}" in added else None
            for n, scale in ((1, 0.75), (2, -1.5))
        ]
        keywords |= {"lora": lora} if any(lora) else {}
        activation = activation_of(self.activation, self.limit)
        keywords |= {"layout": self.layout, "activation": activation}
        return (gate_up[0] if len(gate_up) == 1 else tuple(gate_up), down), keywords

    def with_ids(self, ids):
        return replace(self, ids=torch.as_tensor(ids, device=self.x.device).view(self.ids.shape))

    def start(self, function=mega_moe, dtype=None, **keywords):
        """Runs the forward on fresh leaves. Returns y and the leaves."""
        leaves = [
            tensor.detach().to(dtype or tensor.dtype).requires_grad_(name not in self.frozen)
            for name, tensor in zip(self.names, (self.x, self.weights, *self.experts), strict=True)
        ]
        experts, own = self.arguments(leaves[2:])
        own |= {"fp8": self.fp8} if self.fp8 and function is not fp8_reference else {}
        return function(leaves[0], self.ids, leaves[1], *experts, **keywords | own), leaves

    def gradients(self, y, leaves):
        return torch.autograd.grad(y, leaves, self.dy.to(y.dtype))

    def finish(self, y, leaves):
        grads = self.gradients(y, [leaf for leaf in leaves if leaf.requires_grad])
        names = [name for name in self.names if name not in self.frozen]
        return dict(zip(("y", *names), (y.detach(), *grads), strict=True))

    def run(self, function=mega_moe, dtype=None, **keywords):
        return self.finish(*self.start(function, dtype, **keywords))

    def expanded(self):
        stacks = [t.dequantize() if isinstance(t, Packed) else t for t in self.experts]
        return replace(self, experts=(*stacks,))

    def reference(self):
        if self.fp8:
            return self.run(fp8_reference)
        return self.expanded().run(moe_reference, torch.float64)

    def check(self, results):
        for name, expected in self.reference().items():
            assert_matches(results[name], expected, self.x.dtype, name, self.fp8)


@dataclass(frozen=True)
class GroupedCase(MoeCase):
    """Its ids are sorted, so `mega_moe` and the reference compute what `grouped_experts` does."""

    counts: tuple = ()
    reverse: bool = False
    delays: bool = False

    def call(self, rows, _, weights, *experts, **keywords):
        counts = keywords.pop("counts", None)
        counts = torch.tensor(self.counts, device=rows.device) if counts is None else counts
        keywords |= {"reverse": self.reverse, "delayed": self.delayed if self.delays else None}
        return grouped_experts(rows, counts, weights[:, 0], *experts, **keywords)

    @cached_property
    def delayed(self):
        return DelayedGrads()

    def start(self, function=None, dtype=None, **keywords):
        return super().start(function or self.call, dtype, **keywords)

    def run(self, function=None, dtype=None, **keywords):
        return super().run(function, dtype, **keywords)

    def gradients(self, y, leaves):
        y.backward(self.dy.to(y.dtype))
        while self.delayed:
            self.delayed.backward_dw()
        return [leaf.grad for leaf in leaves]


def grouped_case(counts, padding=0, hidden=64, width=32, *, reverse=False, delays=False, **others):
    case = moe_case(sum(counts) + padding, hidden, width, len(counts), 1, **others)
    experts = [*range(len(counts))][:: -1 if reverse else 1]
    ids = torch.tensor([*experts, -1]).repeat_interleave(torch.tensor([*counts, padding]))
    return GroupedCase(**vars(case.with_ids(ids)), counts=counts, reverse=reverse, delays=delays)


def moe_case(
    tokens=8,
    hidden=64,
    width=32,
    experts=4,
    top_k=2,
    *,
    dtype=torch.float32,
    device="cpu",
    layout="EOI",
    pair=False,
    limit=None,
    scale=1.0,
    lowest_id=0,
    seed=0,
    activation="swiglu",
    biases=(False, False),
    ranks=(0, 0),
    fp8=None,
):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, std=1.0):
        return (torch.randn(shape, generator=generator) * std).to(device, dtype)

    outputs = width * activation_of(activation, None).arity
    matrices = [normal(experts, outputs, hidden, std=hidden**-0.5)]
    matrices = list(matrices[0].chunk(2, 1)) if pair else matrices
    matrices.append(normal(experts, hidden, width, std=width**-0.5))
    case = MoeCase(
        x=normal(tokens, hidden, std=scale),
        ids=torch.randint(lowest_id, experts, (tokens, top_k), generator=generator).to(device),
        weights=torch.rand((tokens, top_k), generator=generator).to(device),
        experts=tuple((m if layout == "EOI" else m.mT).contiguous() for m in matrices),
        dy=normal(tokens, hidden),
        layout=layout,
        limit=limit,
        activation=activation,
        fp8=fp8,
    )
    shapes, added = ((outputs, hidden), (hidden, width)), {}
    for name, wanted, (rows, _) in zip(("gate_up_bias", "down_bias"), biases, shapes, strict=True):
        added |= {name: normal(experts, rows, std=0.5 * scale)} if wanted else {}
    for n, rank, (rows, columns) in zip((1, 2), ranks, shapes, strict=True):
        if rank:
            added[f"a{n}"] = normal(experts, rank, columns, std=columns**-0.5)
            added[f"b{n}"] = normal(experts, rows, rank, std=0.5 * rank**-0.5)
    return replace(case, experts=(*case.experts, *added.values()), added=(*added,))


def assert_same_bits(first, second):
    for name, tensor in first.items():
        assert torch.equal(tensor, second[name]), f"{name} differs"


def meta_stacks(spec, grad_dtype):
    """Contiguous parameters in the "EOI" layout, and their gradients."""
    tensors = random_step(spec, torch.device("meta")).items()
    return {n: t.to(grad_dtype) if n in GRADS else t for n, t in tensors if n in STACKS}
