"""The benchmarks' targets, and whether a case's results meet them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tileweave_bench.moe_problems import CPU_SHAPES, GPU_SHAPES, WIDE_SHAPES, MoeShape
from tileweave_bench.report import Result, Verdict
from tileweave_bench.roster import OURS
from tileweave_recipes.machine.devices import device_name

IN_MOE_LAYER = "Tileweave in MoELayer"
"""The step benchmark's contender with `framework.dispatch=megatron`."""


class Target(NamedTuple):
    """A bound on one of our figures."""

    figure: str
    least: float = -math.inf
    most: float = math.inf
    peers: Sequence[str] = ()
    """Those that must have been timed for it to be met."""
    contender: str = OURS


LEAN = f"{OURS} lean"
_PEAK, _SPILLS = Target("peak_vs_grouped_mm", most=1), Target("spilled_bytes", most=0)


def moe_targets(
    shape: MoeShape, dtype: torch.dtype, device: torch.device, peers: Sequence[str]
) -> list[Target]:
    if not _is_standard(shape, device) or (device.type == "cpu" and dtype == torch.float16):
        return []
    _, tokens, hidden, width, _, top_k = shape
    x_and_z_bytes = tokens * (hidden + 2 * top_k * width) * dtype.itemsize
    kept = Target("kept_mib", most=1.1 * x_and_z_bytes / 2**20)
    if not shape.has_backward:
        return [Target("vs_best_peer", least=1, peers=peers)]
    if shape.name == "cpu":
        lead = 1.3 if dtype == torch.bfloat16 else 1.15
        return [Target("vs_best_peer", lead, peers=peers), Target("of_floor", least=0.9), kept]
    if device.type == "cpu":
        return [Target("vs_best_peer", least=1.2, peers=peers), kept]
    others = [Target("megakernel_vs_staged", least=1), _PEAK, kept]
    if shape in WIDE_SHAPES:
        return [Target("vs_best_peer", 1, peers=peers), Target("of_floor", least=0.88), *others]
    return [Target("vs_best_peer", least=1.3, peers=peers), *others]


def moe_count_targets(shape: MoeShape) -> list[Target]:
    padding = [Target("padding", most=0.06)] if shape.name == "qwen3-30b" else []
    return _also_lean([_PEAK, *padding, _SPILLS] if shape in GPU_SHAPES else [])


def spill_targets() -> list[Target]:
    return _also_lean([_SPILLS])


def _also_lean(targets: list[Target]) -> list[Target]:
    return [*targets, *(target._replace(contender=LEAN) for target in targets)]


def fp8_targets(shape: MoeShape, device: torch.device, peer: str) -> list[Target]:
    targets = [Target("vs_bf16", least=1.3), Target("vs_best_peer", least=1, peers=[peer])]
    return targets if shape in WIDE_SHAPES and device.type == "cuda" else []


def mhc_count_targets() -> list[Target]:
    return [_SPILLS]


def scaling_targets(shape: MoeShape, scale: int, device: torch.device) -> list[Target]:
    if not _is_standard(shape, device) or scale != 10:
        return []
    return [Target("time_ratio", most=11), Target("peak_ratio", most=11)]


def other_expert_targets(shape: MoeShape, device: torch.device) -> list[Target]:
    return [Target("times_swiglu", most=1.1)] * _is_standard(shape, device)


def ep_targets(shape: MoeShape, ep: int, dtype: torch.dtype, device: torch.device) -> list[Target]:
    if device.type == "cpu":
        applies, lead = (shape.name, ep, dtype) == ("cpu", 2, torch.bfloat16), 1.7
    else:
        applies, lead = shape in GPU_SHAPES, 1.3
    figures, collective = ("vs_megatron", "vs_deepspeed") * applies, f"{OURS} collective"
    targets = [Target(figure, lead) for figure in figures]
    if device.type == "cpu":
        targets += [Target(figure, 1.4, contender=collective) for figure in figures]
    if (ep, shape.top_k) == (2, 8):
        targets.append(Target("of_bytes_by_route", most=0.4, contender=collective))
    return targets


def mhc_targets(
    hidden_size: int, shifted: bool, device: torch.device, peers: Sequence[str]
) -> list[Target]:
    kept = Target("kept_bytes_a_token", most=2 * hidden_size + 512)
    if device.type == "cpu":
        return [Target("vs_best_peer", least=2, peers=peers), kept]
    floor = Target("times_floor", most=1.4 if shifted else 1.65)
    return [floor, Target("vs_best_peer", least=1.5, peers=peers), kept]


def step_targets(framework: str, device: torch.device, stock: Sequence[str]) -> list[Target]:
    """For the benchmark's own model, in BF16."""
    if framework == "deepspeed":
        return [Target("vs_stock", least=1, peers=stock), Target("vs_deepspeed_moe", least=1.3)]
    lead = Target("vs_stock", least=1.5, peers=stock)
    if device.type != "cpu":
        return [lead]
    return [lead._replace(least=1.7), lead._replace(least=1.3, contender=IN_MOE_LAYER)]


def model_targets(trains: bool) -> list[Target]:
    """For the default model, in BF16."""
    return [Target("vs_stock", least=1.3 if trains else 1)]


def lora_targets(rank: int) -> list[Target]:
    """For the default model, in BF16."""
    return [Target("vs_stock", least=2), Target("peak_ratio", most=0.5)] * (rank == 16)


def _is_standard(shape: MoeShape, device: torch.device) -> bool:
    return shape in (CPU_SHAPES if device.type == "cpu" else GPU_SHAPES)


def wrong_setting(device: torch.device, dtype: torch.dtype) -> str:
    """Why this run can neither meet nor miss a target, or "" if it can."""
    name = device_name(device.type)
    if device.type == "cpu" or (dtype == torch.bfloat16 and ("H100" in name or "H200" in name)):
        return ""
    return "the target is for BF16 on an H100 or H200"


def judge(case: str, target: Target, results: Sequence[Result], obstacle: str = "") -> Verdict:
    """A missing peer leaves a target "not shown", unless those that ran already beat it."""
    figures = {row.contender.lower(): row.figures for row in results if row.case == case}
    value = figures.get(target.contender.lower(), {}).get(target.figure)
    bound = f">= {target.least:.4g}" if target.most == math.inf else f"<= {target.most:.5g}"
    untimed = ", ".join(peer for peer in target.peers if not figures.get(peer.lower()))
    note = f"not timed: {untimed}" if untimed else ""
    if value is None:
        verdict, note = "not shown", "not measured"
    elif obstacle:
        verdict, note = "not shown", obstacle
    elif not target.least <= value <= target.most:
        verdict = "missed"
    else:
        verdict = "not shown" if untimed else "met"
    whose = target.contender.lower().removeprefix(OURS)
    return Verdict(case, f"{whose} {target.figure} {bound}".strip(), value, verdict, note)
