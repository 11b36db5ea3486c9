"""The benchmarks' targets, and whether a case's results meet them."""

import math
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import NamedTuple

from tileweave_bench.harness.results import (
    ANY_PEER,
    FLOOR,
    LIMIT,
    OURS,
    Result,
    Verdict,
    fastest_peer,
)

IN_MOE_LAYER = "Tileweave in MoELayer"
"""The step benchmark's contender with `framework.dispatch=megatron`."""


class Target(NamedTuple):
    """A bound on one of our figures, or on its ratio to the best of the contenders `against`.

    With `least` that ratio is theirs over ours, a speed-up. With `most` it is ours over theirs.
    """

    wording: str
    """With a place for the bound."""
    against: Sequence[str] = ()
    least: float = 0
    most: float = math.inf
    figure: str = "step_ms"
    contender: str = OURS

    def __str__(self) -> str:
        return self.wording.format(self.least or self.most)

    def format(self, value: float) -> str:
        """A measured value, in the unit of the bound."""
        return f"{value:.0%}" if "%" in self.wording else f"{value:.2f}".removesuffix(".00")

    def judge(self, rows: Sequence[Result]) -> Verdict:
        """An untimed peer leaves a target "not shown", unless those that ran already beat it."""
        ours = (row.figures for row in rows if row.contender.lower() == self.contender.lower())
        value = next(ours, {}).get(self.figure)
        untimed = [name for name in self.against if not fastest_peer(rows, [name], self.figure)]
        if value is not None and self.against:
            best = fastest_peer(rows, self.against, self.figure)
            value = (
                (best.figures[self.figure] / value) ** (1 if self.least else -1) if best else None
            )
        if value is not None and not self.least <= value <= self.most:
            verdict = "missed"
        else:
            verdict = "not shown" if untimed or value is None else "met"
        note = f"not timed: {', '.join(untimed)}" if untimed else ""
        return Verdict(rows[0].case, str(self), value, verdict, note)


class Workload(NamedTuple):
    """Cases that share their targets."""

    title: str
    patterns: Sequence[str]
    targets: Sequence[Target]

    def has(self, case: str) -> bool:
        return any(fnmatch(case, pattern) for pattern in self.patterns)


def _faster(least: float, what: str, *against: str, ours: str = OURS) -> Target:
    """`what` names the contenders in words, or is the only one."""
    whose = "" if ours == OURS else f"{ours}: "
    wording = f"{whose}{'no slower than' if least == 1 else '{:g} times the speed of'} {what}"
    return Target(wording, against or [what], least, contender=ours)


def _routed(*shapes: str, suffix: str = "") -> list[str]:
    return [f"{shape} {routing}{suffix}" for shape in shapes for routing in ("even", "skewed")]


_WIDE, _NARROW = ("dsv3-ep32", "dsv3-ep8"), ("qwen3-30b", "fine-7b", "small-batch")
_FOUR_BITS = ("mxfp4", "int4", "nf4")
_OUR_BF16 = ("our BF16", f"{OURS} bf16")
_TORCH = ("the fastest torch peer", "grouped_mm", "compiled")
_FASTEST = ("the fastest peer", ANY_PEER)
_GPU_MOE = (*_FASTEST, "grouped_mm", "compiled", "liger")
_GPU_MHC = (*_FASTEST, "megatron", "megatron-fused", "liger", "compiled")
_CPU_MHC = (*_FASTEST, "megatron", "compiled")
_STOCK = ("the fastest stock layer", ANY_PEER)
_PUSH, _COLLECTIVE = f"{OURS} push", f"{OURS} collective"

PEAK = Target("peak memory no higher than grouped_mm's", ["grouped_mm"], most=1, figure="peak_mib")
_KEPT = Target("keeps at most {:g} times x and z", most=1.1, figure="kept_ratio")
_MHC_KEPT = Target("keeps at most {:g} bytes a token", most=512, figure="kept_bytes_a_token")
_OF_LIMIT = Target("{:.0%} of the arithmetic limit", [LIMIT])
_MHC_FLOOR = Target("at most {:g} times the floor's time", [FLOOR])
_MEGAKERNEL = _faster(1, "staged launches", f"{OURS} staged", ours=f"{OURS} megakernel")
_SCALING = [
    Target("at most {:g} times the time", most=11, figure="time_ratio"),
    Target("at most {:g} times the peak", most=11, figure="peak_ratio"),
]
_BIASES = [Target("at most {:g} times SwiGLU's time", ["swiglu"], most=1.1)]
_BYTES = Target(
    f"{_COLLECTIVE}: sends at most {{:g}} of a row for each route",
    most=0.4,
    figure="of_bytes_by_route",
    contender=_COLLECTIVE,
)


def _on_any_device(*shapes: str) -> list[Workload]:
    kinds = [f"{shape} {kind}" for shape in shapes for kind in ("gpt-oss", "geglu", "gelu")]
    half = Target("at most {:g} of PEFT's memory", [ANY_PEER], most=0.5, figure="peak_mib")
    native = _faster(1.3, "DeepSpeed MoE")
    return [
        Workload("Ten times the tokens", [f"{shape} 10x tokens" for shape in shapes], _SCALING),
        Workload("Experts with biases", kinds, _BIASES),
        Workload("DeepSpeed step", ["deepspeed, *"], [_faster(1, *_STOCK), native]),
        Workload("Granite 1B, fine-tuning", ["fine-tuning *"], [_faster(1.3, "stock", ANY_PEER)]),
        Workload("Granite 1B, generating", ["generating *"], [_faster(1, "stock", ANY_PEER)]),
        Workload("Granite 1B, LoRA", ["LoRA of rank 16 *"], [_faster(2, "PEFT", ANY_PEER), half]),
    ]


TARGETS = {
    "cpu": [
        Workload(
            "MoE step: cpu, granite-1b",
            _routed("cpu", "granite-1b"),
            [_faster(1.6, *_TORCH), _faster(2, "kt-kernel"), _KEPT],
        ),
        Workload(
            "The same on one thread",
            _routed("cpu", "granite-1b", suffix=" on one thread"),
            [_faster(1.4, "kt-kernel")],
        ),
        Workload("MoE step: cpu", _routed("cpu"), [_OF_LIMIT._replace(least=0.6)]),
        Workload(
            "MoE step: granite-1b-2048",
            _routed("granite-1b-2048"),
            [_OF_LIMIT._replace(least=0.75)],
        ),
        Workload("MoE step: few-wide", _routed("few-wide"), [_faster(1.3, *_TORCH)]),
        Workload(
            "MoE forward: every shape",
            _routed("cpu", "granite-1b", "granite-1b-2048", "few-wide", "decode-[18]"),
            [_faster(1, "zentorch")._replace(figure="forward_ms")],
        ),
        Workload("MoE forward: decoding", ["decode-[18] even"], [_faster(1, *_TORCH)]),
        Workload(
            "Packed experts: LoRA step",
            _routed("granite-1b", "granite-1b-2048", suffix=", packed *"),
            [_faster(0.85, *_OUR_BF16)],
        ),
        Workload(
            "The same in MXFP4",
            _routed("granite-1b", "granite-1b-2048", suffix=", packed mxfp4"),
            [_faster(3, "kt-kernel")],
        ),
        Workload(
            "Packed experts: one token, 4 bits",
            [f"decode-1 even, packed {format}" for format in _FOUR_BITS],
            [_faster(1.5, *_OUR_BF16)],
        ),
        Workload(
            "gpt-oss-20b's shapes, LoRA",
            ["gpt-oss-20b's shapes on 512 tokens"],
            [Target("at most {:g} GB for the whole process", most=20, figure="peak_gb")],
        ),
        Workload("mHC, 1024x512", ["1024x512 *"], [_faster(3.5, *_CPU_MHC), _MHC_KEPT]),
        Workload("mHC, 512x4096", ["512x4096 *"], [_faster(6, *_CPU_MHC), _MHC_KEPT]),
        Workload(
            "The layer at ep 2",
            ["cpu ep=2"],
            [_faster(2, "megatron", ours=_PUSH), _faster(1.6, "megatron", ours=_COLLECTIVE)],
        ),
        Workload("The layer at ep 2, top 8", ["*,8 ep=2"], [_BYTES]),
        Workload(
            "Megatron step",
            ["megatron, *"],
            [_faster(1.7, *_STOCK), _faster(1.3, *_STOCK, ours=IN_MOE_LAYER)],
        ),
        *_on_any_device("cpu", "granite-1b"),
    ],
    "cuda": [
        Workload("MoE step: narrow shapes", _routed(*_NARROW), [_faster(1.3, *_GPU_MOE)]),
        Workload(
            "MoE step: wide shapes",
            _routed(*_WIDE),
            [_faster(1, *_GPU_MOE), Target("{:.0%} of the floor's speed", [FLOOR], 0.88)],
        ),
        Workload("MoE step: every shape", _routed(*_NARROW, *_WIDE), [_MEGAKERNEL, PEAK, _KEPT]),
        Workload(
            "FP8, wide shapes",
            _routed(*_WIDE, suffix=" fp8"),
            [_faster(1.3, *_OUR_BF16), _faster(1, "transformer_engine")],
        ),
        Workload(
            "Packed experts: LoRA step",
            _routed(*_NARROW, *_WIDE, suffix=", packed *"),
            [_faster(0.8, *_OUR_BF16)],
        ),
        Workload("mHC", ["8192x4096 *", "4096x7168 *"], [_faster(1.5, *_GPU_MHC), _MHC_KEPT]),
        Workload("mHC, shifted", ["*x* shifted"], [_MHC_FLOOR._replace(most=1.4)]),
        Workload("mHC, classic", ["*x* classic"], [_MHC_FLOOR._replace(most=1.65)]),
        Workload(
            "The layer at any ep",
            [f"{shape} ep=*" for shape in (*_NARROW, *_WIDE)],
            [_faster(1.3, *_STOCK, "megatron", "deepspeed")],
        ),
        Workload("Megatron step", ["megatron, *"], [_faster(1.5, *_STOCK)]),
        *_on_any_device(*_NARROW, *_WIDE),
    ],
}
"""By device type. The patterns are of the names that the benchmarks give their cases."""


def targets_for(case: str, device_type: str, hardware: str) -> list[Target]:
    """A GPU's are set for Hopper alone."""
    if device_type != "cpu" and "H100" not in hardware and "H200" not in hardware:
        return []
    return [target for work in TARGETS[device_type] if work.has(case) for target in work.targets]
