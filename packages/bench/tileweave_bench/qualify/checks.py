"""The checks that no other command makes. Each exits with 1 on a fault."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

import tileweave
from tileweave.backends import select_backend
from tileweave_bench.harness.precision import use_ieee_fp32
from tileweave_bench.mhc import peers
from tileweave_bench.mhc.problems import MhcCheck
from tileweave_bench.moe.problems import LAUNCHES, MoeProblem, expected_results, largest_error
from tileweave_bench.npu.checks import check_single_launch
from tileweave_bench.qualify import problems
from tileweave_bench.self_checks import judge
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_recipes.reports.metrics import read_metrics

_MOST_TOKENS = 1101
"""No multiple of a tile, and enough for every shape to keep its kind of tiles."""
_RECIPE_LIMIT = 1e-4


def check_kernels(names: Sequence[str], device: torch.device) -> bool:
    backend = select_backend("triton" if device.type == "cuda" else "auto", device).name
    findings = []
    for name in names:
        problem = problems.make(name, device, _MOST_TOKENS)
        if isinstance(problem, MoeProblem):
            finding = judge(partial(_moe_error, problem, backend), problem.x.dtype)
        else:
            boundary = peers.tileweave(problem, backend)
            finding = judge(partial(MhcCheck(problem).error, boundary), problem.residual.dtype)
        findings.append(finding)
        print(f"{name} on {backend}: {finding}")
    return all(finding.status == "ok" for finding in findings)


def _moe_error(problem: MoeProblem, backend: str) -> float:
    launches = LAUNCHES if backend == "triton" else ("auto", "auto")
    first, second = (
        problem.step(partial(tileweave.mega_moe, backend=backend, launch=launch))
        for launch in launches
    )
    error = largest_error(first, expected_results(problem))
    if error < TOLERANCE[problem.x.dtype] and not all(map(torch.equal, first, second)):
        raise RuntimeError(f"launch={' and '.join(launches)} gave different bits")
    return error


def check_recipe(folder: Path, overrides: Sequence[str]) -> bool:
    """Ten steps of the default recipe, which is in FP32, on Tileweave and on stock."""
    job = ["-m", "kernels=auto,stock", "checkpoint.at_end=false", f"hydra.sweep.dir='{folder}'"]
    job += ["train.steps=10", "train.tensorboard=false", *overrides]
    if subprocess.call([sys.executable, "-m", "tileweave_recipes", "train", *job]):
        return False
    runs = [read_metrics(folder / number) for number in ("0", "1")]
    errors = []
    for figure in ("loss", "grad_norm"):
        errors.append(relative_error(*(torch.tensor([row[figure] for row in r]) for r in runs)))
        status = "ok" if errors[-1] < _RECIPE_LIMIT else "FAILED"
        print(f"{figure}: {status}: relative error {errors[-1]:.1e}, limit {_RECIPE_LIMIT:.0e}")
    return all(error < _RECIPE_LIMIT for error in errors)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    checks = parser.add_subparsers(dest="check", required=True)
    kernels, recipe = checks.add_parser("kernels"), checks.add_parser("recipe")
    kernels.add_argument("--device", type=torch.device, required=True)
    kernels.add_argument("--problems", nargs="+", required=True)
    recipe.add_argument("folder", type=Path)
    recipe.add_argument("overrides", nargs="*")
    single = checks.add_parser("single-launch")
    single.add_argument("--device", required=True)
    single.add_argument("--ep", type=int, default=1)
    args = parser.parse_args(argv)
    use_ieee_fp32()
    if args.check == "single-launch":
        return int(not check_single_launch(args.device, args.ep))
    if args.check == "kernels":
        return int(not check_kernels(args.problems, args.device))
    return int(not check_recipe(args.folder, args.overrides))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
