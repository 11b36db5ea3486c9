"""The benchmarks' targets, and whether a case's results meet them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tileweave_recipes.bench.moe_problems import GPU_SHAPES, WIDE_SHAPES, MoeShape
from tileweave_recipes.bench.report import Result, Verdict, describe_machine
from tileweave_recipes.bench.roster import OURS


class Target(NamedTuple):
    """A bound on one of our figures."""

    figure: str
    least: float = -math.inf
    most: float = math.inf
    peers: Sequence[str] = ()
    """Those that must have been timed for it to be met."""


def moe_targets(shape: MoeShape, peers: Sequence[str]) -> list[Target]:
    if shape not in GPU_SHAPES:
        return []
    _, tokens, hidden, width, _, top_k = shape
    kept = Target("kept_mib", most=1.1 * tokens * (2 * hidden + 4 * top_k * width) / 2**20)
    if shape in WIDE_SHAPES:
        return [Target("vs_best_peer", least=1, peers=peers), Target("of_floor", least=0.75), kept]
    return [Target("vs_best_peer", least=1.2, peers=peers), kept]


def scaling_targets(shape: MoeShape, scale: int) -> list[Target]:
    if shape not in GPU_SHAPES or scale != 10:
        return []
    return [Target("time_ratio", most=11), Target("peak_ratio", most=11)]


def mhc_targets(hidden_size: int, shifted: bool, peers: Sequence[str]) -> list[Target]:
    return [
        Target("times_floor", most=1.5 if shifted else 1.8),
        Target("vs_best_peer", least=1.5, peers=peers),
        Target("kept_bytes_a_token", most=2 * hidden_size + 512),
    ]


def wrong_setting(device: torch.device, dtype: torch.dtype) -> str:
    """Why this run can neither meet nor miss a target, or "" if it can."""
    name = describe_machine(device)["device"]
    if dtype == torch.bfloat16 and ("H100" in name or "H200" in name):
        return ""
    return "the target is for BF16 on an H100 or H200"


def judge(case: str, target: Target, results: Sequence[Result], obstacle: str = "") -> Verdict:
    """A missing peer leaves a target "not shown", unless those that ran already beat it."""
    figures = {row.contender: row.figures for row in results if row.case == case}
    value = figures.get(OURS, {}).get(target.figure)
    bound = f">= {target.least:.4g}" if target.most == math.inf else f"<= {target.most:.5g}"
    untimed = ", ".join(peer for peer in target.peers if not figures.get(peer))
    note = f"not timed: {untimed}" if untimed else ""
    if value is None:
        verdict, note = "not shown", "not measured"
    elif obstacle:
        verdict, note = "not shown", obstacle
    elif not target.least <= value <= target.most:
        verdict = "missed"
    else:
        verdict = "not shown" if untimed else "met"
    return Verdict(case, f"{target.figure} {bound}", value, verdict, note)
