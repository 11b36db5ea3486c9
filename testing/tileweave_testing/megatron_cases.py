"""Megatron configurations as plain data, and how two training runs of one are compared."""

import gc
import sys
from dataclasses import dataclass, field

import cloudpickle
import pytest
import torch

from tileweave_testing.ranks import PRELOAD, run_ranks

if not torch.cuda.device_count():  # Importing Megatron would start CUDA, which no fork survives.
    PRELOAD.extend(["tileweave_testing.megatron_job", "megatron.training.training"])


@dataclass(frozen=True)
class Case:
    """By default: two MoE layers with a shared expert and classic mHC, in FP32."""

    config: dict = field(default_factory=dict)  # TransformerConfig
    ddp: dict = field(default_factory=dict)  # DistributedDataParallelConfig
    options: dict = field(default_factory=dict)  # with_tileweave
    spec: str = "fused_norm"  # A key of megatron_job.SPECS.
    pattern: str | None = None  # Builds a HybridModel with these layers.
    padded: bool = False
    device: str = "cpu"
    change: object = None  # Called with each model once it is built.
    unchecked: dict = field(default_factory=dict)  # Set last, since Megatron would ask for a GPU.


def case(ddp=None, options=None, spec="fused_norm", pattern=None, padded=False, **config):
    device, change = config.pop("device", "cpu"), config.pop("change", None)
    unchecked = config.pop("unchecked", {})
    names = {
        "ep": "expert_model_parallel_size",
        "tp": "tensor_model_parallel_size",
        "etp": "expert_tensor_parallel_size",
        "cp": "context_parallel_size",
        "pp": "pipeline_model_parallel_size",
        "vpp": "virtual_pipeline_model_parallel_size",
        "mhc": "enable_mhc_connections",
    }
    config = {names.get(name, name): value for name, value in config.items()}
    return Case(config, ddp or {}, options or {}, spec, pattern, padded, device, change, unchecked)


def run_selected(request, num_ranks, function, cases):
    """Runs `function(case)` in one set of ranks for each case that a selected test names.

    Returns a function from a name to every rank's result.
    """
    wanted = {
        item.callspec.params.get("name")
        for item in request.session.items
        if request.fixturename in item.fixturenames and hasattr(item, "callspec")
    }
    selected = {name: value for name, value in cases.items() if name in wanted}
    cloudpickle.register_pickle_by_value(request.module)
    outcomes = run_ranks(num_ranks, _run_each, function, selected, timeout=540)
    return lambda name: [outcome[name] for outcome in outcomes]


def _run_each(rank, function, cases):
    gc.freeze()  # Makes later collections quick.
    outcomes = {}
    for name, value in cases.items():
        print(f"rank {rank} starts {name}", file=sys.stderr)  # Shown if a rank fails or hangs.
        outcomes[name] = function(value)
    return outcomes


def names(default, full=()):
    return [*default, *(pytest.param(name, marks=pytest.mark.full) for name in full)]


def train_both(value):
    """Both models are built from one seed, and must come out with the same weights."""
    from tileweave_testing.megatron_job import Job

    return Job(value, swapped=False).train(), Job(value, swapped=True).train()


def assert_same_training(expected, actual):
    """Compares losses, gradient norms and how far each weight moved."""
    is_exact = all(weight.dtype == torch.float32 for weight in expected["end"].values())
    close = 1e-5 if is_exact else 2e-2
    torch.testing.assert_close(actual["start"], expected["start"], rtol=0, atol=0)
    for figure, rel in (("losses", close), ("norms", 3 * close)):
        wanted = pytest.approx(expected[figure], rel=rel)
        assert actual[figure] == wanted, f"{figure} are {actual[figure]}, not {wanted}"
    assert expected["norms"][0] > 0
    for name, end in expected["end"].items():
        size, moved = end.float().norm(), (end.float() - expected["start"][name]).norm()
        error = (actual["end"][name].float() - end).norm()
        allowed = 1e-4 * moved + 1e-6 * (size + 1) if is_exact else 0.2 * moved + 4e-3 * (size + 1)
        assert error <= allowed, f"{name} moved {moved:.3g}, and is off by {error:.3g}"
