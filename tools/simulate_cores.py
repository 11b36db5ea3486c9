"""Prints how busy the native MoE's plans keep a large CPU, in the planner's simulator.

python tools/simulate_cores.py
"""

from dataclasses import replace

from tabulate import tabulate

from tileweave_kernels.native.moe.split import native_split
from tileweave_plan import token_bucket
from tileweave_plan.hardware import load_hardware
from tileweave_plan.moe import MoeSpec, plan_moe
from tileweave_plan.simulate import simulate
from tileweave_recipes.compose import config_dir

NUM_WORKERS = 64
SPECS = {
    "Granite 1B, 256 tokens": MoeSpec(256, 1024, 512, 32, 8),
    "Granite 1B, 2,048 tokens": MoeSpec(2048, 1024, 512, 32, 8),
    "gpt-oss-20b, 512 tokens": MoeSpec(512, 2880, 2880, 32, 4),
    "gpt-oss-20b, 4,096 tokens": MoeSpec(4096, 2880, 2880, 32, 4),
}


def routings(num_experts: int) -> dict[str, list[float]]:
    """Skewed is the benchmarks' Zipf routing. The hot expert comes last, which is the worst."""
    skewed = [1 / rank for rank in range(num_experts, 0, -1)]
    return {
        "even": [1] * num_experts,
        "skewed": skewed,
        "one expert": [0] * (num_experts - 1) + [1],
    }


def busy(
    spec: MoeSpec, shares: list[float], directions: tuple[str, ...] = ("forward", "backward")
) -> float:
    """The share of a step for which the average worker runs tasks."""
    core = load_hardware(config_dir() / "hardware/cpu.toml")
    hardware = replace(
        core,
        num_cores=NUM_WORKERS,
        memory_bytes_per_second=400e9,
        cache_bytes=2**28,
        task_seconds=1e-6,
        launch_seconds=20e-6,
    )
    split = native_split(replace(spec, num_tokens=token_bucket(spec.num_tokens)), NUM_WORKERS)
    passes = [simulate(plan_moe(spec, split, way), hardware, shares=shares) for way in directions]
    return sum(sum(each.busy.values()) for each in passes) / sum(each.seconds for each in passes)


def main() -> None:
    rows = [
        {"Step": name}
        | {kind: f"{busy(spec, shares):.0%}" for kind, shares in routings(32).items()}
        for name, spec in SPECS.items()
    ]
    print(tabulate(rows, "keys", "github"))
    for name, spec in [*SPECS.items()][::2]:
        shares = [expert % (32 // spec.top_k) == 0 for expert in range(32)]
        share = busy(replace(spec, num_tokens=1), shares, ("forward",))
        print(f"{name.split(',')[0]}, one token's forward: {share:.0%}")


if __name__ == "__main__":
    main()
