"""Random MoE problems, and their results as named tensors."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from tileweave import DelayedGrads, grouped_experts, mega_moe
from tileweave_kernels.moe_interface import Experts
from tileweave_kernels.reference.moe import moe_reference
from tileweave_testing.accuracy import assert_matches


@dataclass(frozen=True)
class MoeCase:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    experts: tuple
    dy: torch.Tensor
    layout: str = "EOI"
    limit: float | None = None

    def with_ids(self, ids):
        return replace(self, ids=torch.as_tensor(ids, device=self.x.device).view(self.ids.shape))

    def start(self, function=mega_moe, dtype=None, **keywords):
        """Runs the forward on fresh leaves. Returns y and the leaves."""
        leaves = [
            tensor.detach().to(dtype or tensor.dtype).requires_grad_()
            for tensor in (self.x, self.weights, *self.experts)
        ]
        x, weights, *gate_up, down = leaves
        gate_up = gate_up[0] if len(gate_up) == 1 else tuple(gate_up)
        keywords |= {"layout": self.layout, "swiglu_limit": self.limit}
        return function(x, self.ids, weights, gate_up, down, **keywords), leaves

    def gradients(self, y, leaves):
        return torch.autograd.grad(y, leaves, self.dy.to(y.dtype))

    def finish(self, y, leaves):
        grads = self.gradients(y, leaves)
        experts = ("dw1", "dw2") if len(self.experts) == 2 else ("dgate", "dup", "dw2")
        return dict(zip(("y", "dx", "dweights", *experts), (y.detach(), *grads), strict=True))

    def run(self, function=mega_moe, dtype=None, **keywords):
        return self.finish(*self.start(function, dtype, **keywords))

    def reference(self):
        return self.run(moe_reference, torch.float64)

    def check(self, results):
        for name, expected in self.reference().items():
            assert_matches(results[name], expected, self.x.dtype, name)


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
):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, std=1.0):
        return (torch.randn(shape, generator=generator) * std).to(device, dtype)

    matrices = [normal(experts, 2 * width, hidden, std=hidden**-0.5)]
    matrices = list(matrices[0].chunk(2, 1)) if pair else matrices
    matrices.append(normal(experts, hidden, width, std=width**-0.5))
    return MoeCase(
        x=normal(tokens, hidden, std=scale),
        ids=torch.randint(lowest_id, experts, (tokens, top_k), generator=generator).to(device),
        weights=torch.rand((tokens, top_k), generator=generator).to(device),
        experts=tuple((m if layout == "EOI" else m.mT).contiguous() for m in matrices),
        dy=normal(tokens, hidden),
        layout=layout,
        limit=limit,
    )


def assert_same_bits(first, second):
    for name, tensor in first.items():
        assert torch.equal(tensor, second[name]), f"{name} differs"


def meta_experts(spec, dtype):
    """Contiguous weights in the "EOI" layout."""
    stack, hidden, width = spec.num_experts, spec.hidden_size, spec.intermediate_size
    gate_up = torch.empty((stack, 2 * width, hidden), dtype=dtype, device="meta")
    return Experts((gate_up,), gate_up.new_empty((stack, hidden, width)))
