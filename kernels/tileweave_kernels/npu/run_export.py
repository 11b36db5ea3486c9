"""Runs `ascend910b` plans through the single-launch kernels in PTO-ISA's CPU simulator.

The data is random, all that the kernels write starts as NaN, and the results are compared with the
FP64 reference. This is a check of the kernels and the plans, and no way to compute on a CPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import nan
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.common.mhc import MhcInputs, MhcOptions, MhcOutputs
from tileweave_kernels.common.workspace import Shapes, Workspace
from tileweave_kernels.npu.megakernel.launches import Launch, Peers
from tileweave_kernels.npu.megakernel.simulator import new_failure_record, simulate
from tileweave_kernels.npu.mhc import kernel_pass as mhc
from tileweave_kernels.npu.moe import kernel_pass as moe
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_kernels.reference.moe import moe_reference, swiglu
from tileweave_plan import Plan
from tileweave_plan.ascend import AscendMoe
from tileweave_plan.mhc.graph import MhcSpec

_CPU, _BF16 = torch.device("cpu"), torch.bfloat16
_TIMEOUT = 60.0


def lacks(spec: AscendMoe | MhcSpec) -> str | None:
    """What a plan needs and the kernels do not have, or None."""
    if isinstance(spec, MhcSpec):
        return "a boundary that closes a chain" if spec.closes else mhc.lacks(spec)
    if not spec.gated:
        return "experts without a gate"
    dtype = "bfloat16" if spec.dtype_size == 2 else "float32"
    return moe.lacks(dtype, spec.hidden_size, spec.intermediate_size)


def trial_of(plans: Sequence[Plan[Any]], tilings: Mapping[str, bytes] | None = None) -> "Trial":
    """`tilings` are the files of a MoE export."""
    return MoeTrial(plans, tilings) if plans[0].block == "moe" else MhcTrial(plans[0])


class Trial(ABC):
    launches: list[Launch]

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    @abstractmethod
    def results(self, rank: int) -> dict[str, Tensor]: ...

    @abstractmethod
    def expected(self) -> dict[str, Tensor]:
        """The results of all ranks, one after another."""

    def errors(self) -> dict[str, float]:
        """Runs the launches. A rank's results are taken the moment that its launch ends."""
        ranks: dict[int, dict[str, Tensor]] = {}

        def take(rank: int) -> None:
            ranks[rank] = {name: tensor.clone() for name, tensor in self.results(rank).items()}

        simulate(self.launches, take)
        return {
            name: relative_error(torch.cat([ranks[r][name] for r in sorted(ranks)]), expected)
            for name, expected in self.expected().items()
        }

    def _normal(self, *shape: int, std: float = 1, dtype: torch.dtype = _BF16) -> Tensor:
        return (torch.randn(shape, generator=self._generator, device=_CPU) * std).to(dtype)


def _unwritten(*shape: int, dtype: torch.dtype = _BF16) -> Tensor:
    return torch.full(shape, nan, dtype=dtype, device=_CPU)


class MoeTrial(Trial):
    """Later experts get more rows than earlier ones. To the reference, each row is a token."""

    def __init__(
        self, plans: Sequence[Plan[AscendMoe]], tilings: Mapping[str, bytes] | None
    ) -> None:
        super().__init__()
        spec, self._forward = plans[0].spec, plans[0].direction == "forward"
        ranks, local, hidden = spec.ep, spec.num_local_experts, spec.hidden_size
        width, experts = spec.intermediate_size, torch.arange(spec.num_experts)
        scores = self._normal(ranks, spec.num_tokens, len(experts), dtype=torch.float32)
        chosen = (scores + experts / len(experts)).topk(min(spec.top_k, len(experts))).indices
        counts = torch.stack([ids.flatten().bincount(minlength=len(experts)) for ids in chosen])
        self._counts = counts.view(ranks, ranks, local).mT.contiguous()
        order = experts.view(ranks, local).T.flatten().repeat(ranks)
        self._ids = order.repeat_interleave(self._counts.flatten())
        self._x, self._dy = (self._normal(len(self._ids), hidden) for _ in range(2))
        self._stacks = {
            name: self._normal(len(experts), outputs, inputs, std=inputs**-0.5)
            for name, outputs, inputs in (("w1", 2 * width, hidden), ("w2", hidden, width))
        }
        if spec.layout == "EIO":
            self._stacks = {name: w.mT.contiguous().mT for name, w in self._stacks.items()}
        sizes = (len(self._ids) // ranks, int(self._counts.sum((0, 1)).max()))
        fields = moe.window_fields(hidden, local, ranks, *sizes)
        self._windows, offsets = _windows(fields, ranks)
        self.launches = []
        for plan, window in zip(plans, self._windows, strict=True):
            parts = (window["counters"], window["arrivals"], offsets - offsets[plan.rank])
            peers = Peers(*parts, 1, _TIMEOUT) if ranks > 1 else None
            tensors = self._tensors(plan, window) | {"offsets": parts[2]}
            arguments = (self._counts.numpy(), new_failure_record(), peers and window, peers)
            self.launches.append(moe.MoePass(plan, _CPU, None, tilings).launch(tensors, *arguments))
            self.launches[-1].tensors["workspace"].fill_(255)

    def _tensors(self, plan: Plan[AscendMoe], window: Mapping[str, Tensor]) -> dict[str, Tensor]:
        spec, rank, local = plan.spec, plan.rank, plan.spec.num_local_experts
        tensors = {n: w[rank * local : (rank + 1) * local] for n, w in self._stacks.items()}
        parts = [self._x[self._ids == rank * local + expert] for expert in range(local)]
        if self._forward:
            widths = {name: spec.width(name) for name in ("x_rows", "z", "a")}
            tensors |= {n: _unwritten(sum(map(len, parts)), width) for n, width in widths.items()}
            return tensors | {"x": self._x.chunk(spec.ep)[rank], "y": window["returned"]}
        products = [
            rows.float() @ w.float().T for rows, w in zip(parts, tensors["w1"], strict=True)
        ]
        z = torch.cat(products).to(_BF16)
        gate, up = z.float().chunk(2, 1)
        tensors |= {f"d{name}": torch.full_like(w, nan) for name, w in tensors.items()}
        tensors |= {"x_rows": torch.cat(parts), "z": z, "a": swiglu(gate, up, None).to(_BF16)}
        return tensors | {"dy": self._dy.chunk(spec.ep)[rank], "dx": window["returned"]}

    def results(self, rank: int) -> dict[str, Tensor]:
        names = ("y",) if self._forward else ("dx", "dw1", "dw2")
        return {name: self.launches[rank].tensors[name] for name in names}

    def expected(self) -> dict[str, Tensor]:
        x, w1, w2 = leaves = [
            t.double().requires_grad_() for t in (self._x, *self._stacks.values())
        ]
        with torch.enable_grad():
            y = moe_reference(x, self._ids[:, None], x.new_ones(len(x), 1), w1, w2)
        if self._forward:
            return {"y": y}
        grads = torch.autograd.grad(y, leaves, self._dy.double())
        return dict(zip(("dx", "dw1", "dw2"), grads, strict=True))


def _windows(fields: Shapes, num_ranks: int) -> tuple[list[dict[str, Tensor]], Tensor]:
    """Every rank's window, and where it starts."""
    layout = Workspace(_CPU, lambda _: fields).placement(0)
    memory = torch.zeros(num_ranks, layout.num_bytes, dtype=torch.uint8, device=_CPU)
    windows = [layout.carve(own) for own in memory]
    for window in windows:
        window["received"].fill_(nan)
        window["returned"].fill_(nan)
    return windows, torch.arange(num_ranks) * memory.stride(0)


class MhcTrial(Trial):
    """A backward starts from what the reference's forward computes."""

    def __init__(self, plan: Plan[MhcSpec]) -> None:
        super().__init__()
        spec, self._forward, wide = plan.spec, plan.direction == "forward", torch.float32
        tokens, n, hidden = spec.num_tokens, spec.num_streams, spec.hidden_size
        normal, mixes = self._normal, [(tokens, n), (tokens, n), (tokens, n, n)]
        pre, post, mix = (normal(*shape, dtype=wide).sigmoid() for shape in mixes)
        self._inputs = MhcInputs(
            None if spec.opens else normal(tokens, hidden),
            normal(tokens, n, hidden),
            pre if spec.shifted else None,
            None if spec.opens else post,
            None if spec.opens else mix,
            normal(spec.num_logits, n * hidden, std=(n * hidden) ** -0.5, dtype=wide),
            torch.tensor([0.7, -0.9, 1.1], device=_CPU),
            normal(spec.num_logits, std=0.5, dtype=wide),
            1 + normal(hidden, std=0.25) if spec.norm else None,
        )
        of_mixes = [normal(*shape, std=(n * hidden) ** 0.5, dtype=wide) for shape in mixes]
        self._grads = MhcOutputs._make(
            [normal(tokens, n, hidden), *of_mixes, normal(tokens, hidden)]
        )
        given = {name: t for name, t in self._inputs._asdict().items() if t is not None}
        grads: dict[str, Any] = self._grads._asdict()
        if self._forward:
            self._results = {name: torch.full_like(like, nan) for name, like in grads.items()}
            self._results |= {"new_residual": given["residual"]} if spec.opens else {}
            tensors = {"statistics": _unwritten(tokens, spec.num_logits + 2, dtype=wide)}
        else:
            self._results = {f"grad_{name}": torch.full_like(t, nan) for name, t in given.items()}
            tensors = self._kept(given) | {f"grad_{name}": grad for name, grad in grads.items()}
        tensors |= given | self._results
        tensors["streams"] = tensors["new_residual"]
        tensors["pre"] = tensors["previous_pre_mix" if spec.shifted else "pre_mix"]
        kernel = mhc.MhcPass(plan, _CPU, MhcOptions())
        self.launches = [launch := kernel.launch(tensors, tokens, new_failure_record())]
        launch.tensors["workspace"].fill_(255)
        if all(op.name != "pack_phi" for op in plan.ops):  # Earlier exports leave it to the host.
            rounded = given["phi"].to(_BF16)
            launch.tensors["packed_phi"].copy_(torch.cat([rounded, given["phi"] - rounded]))

    def _kept(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs: Any = self._inputs
        streams, pre_mix, *_ = mhc_reference(*inputs)
        flat = streams.flatten(1).float()
        summed = (given.get("previous_pre_mix", pre_mix)[..., None] * streams).sum(1)
        scale = (summed.square().mean(1) + MhcOptions().norm_eps).rsqrt()
        statistics = torch.column_stack([flat @ given["phi"].T, flat.square().sum(1), scale])
        return {"new_residual": streams, "pre_mix": pre_mix, "statistics": statistics}

    def results(self, rank: int) -> dict[str, Tensor]:
        return _alpha_with_bias(self._results)

    def expected(self) -> dict[str, Tensor]:
        leaves: Any = [t if t is None else t.double().requires_grad_() for t in self._inputs]
        with torch.enable_grad():
            outputs = mhc_reference(*leaves)
        if self._forward:
            return dict(zip(MhcOutputs._fields, outputs, strict=True))
        upstream = [grad.double() for grad in self._grads if grad is not None]
        grads = torch.autograd.grad(outputs, [t for t in leaves if t is not None], upstream)
        return _alpha_with_bias(dict(zip(self._results, grads, strict=True)))


def _alpha_with_bias(results: dict[str, Tensor]) -> dict[str, Tensor]:
    """Alpha's gradient is three sums that can cancel to almost nothing. Bias's is made of the same
    terms, and gives its error a scale."""
    if "grad_alpha" not in results:
        return results
    return results | {"grad_alpha": torch.cat([results["grad_alpha"], results["grad_bias"]])}
