"""The memory estimate against the peak of tensor memory in real CPU jobs."""

import gc

import pytest
import torch

from tileweave_bench.step import measure
from tileweave_recipes.compose import load_config
from tileweave_recipes.planning.estimate import estimate
from tileweave_testing.megatron_cases import run_ranks
from tileweave_testing.megatron_settings import SMALL_V4

COMMON = "train.device=cpu layout.ep=2 model.mhc=none model.top_k=4 model.sinkhorn_iters=4"
LATENT = "model.latent_attention={query_rank:64,key_value_rank:32,rope_dim:16,value_dim:32}"
V4 = f"{SMALL_V4} model.mhc=classic train.seq_length=128 train.global_batch_size=4"
EITHER = [
    "model.mhc=classic train.dtype=bfloat16 train.recompute=true model.num_layers=3",
    "layout.ep=1 layout.tp=2",
    "layout.ep=1 layout.dp=2 model.expert_size=512 train.global_batch_size=4",
    f"{LATENT} router=sigmoid model.num_dense_layers=1 model.vocab_size=2048",
]
MEGATRON = [
    *EITHER,
    "layout.ep=1 layout.pp=2 model.num_layers=3 train.micro_batch_size=4",
    "kernels.transport=collective",
    "framework.dispatch=megatron",
    f"{V4} model.head_dim=64 model.deepseek_v4.window=32",
    f"{V4} model.hidden_size=128 model.num_heads=16 train.dtype=bfloat16 train.recompute=true",
]
DEEPSPEED = [
    *EITHER,
    "framework.zero_stage=2 train.micro_batch_size=4 model.num_experts=32 model.expert_size=128",
    "framework.zero_stage=3 framework.autoep=true",
]


def _peaks(rank, configs):
    peaks = []
    for config in configs:
        gc.collect()  # Or the job before is freed during this one, and counts against it.
        peaks.append(measure(torch.device("cpu"), config, 0).peak_bytes)
    return peaks


@pytest.mark.parametrize(
    ("framework", "jobs"),
    [
        ("megatron", ["model.num_layers=1"]),
        pytest.param("megatron", MEGATRON, marks=pytest.mark.full),
        pytest.param("deepspeed", DEEPSPEED, marks=pytest.mark.full),
    ],
)
def test_it_is_within_a_fifth_and_tells_the_kernels_apart(framework, jobs):
    names = [f"{job} kernels={kernels}" for job in jobs for kernels in ("auto", "stock")]
    configs = [load_config(f"{COMMON} framework={framework} {name}".split()) for name in names]
    measured = run_ranks(2, _peaks, configs, timeout=540)[0]
    estimated = [estimate(config).total_bytes for config in configs]
    ratios = {name: a / b for name, a, b in zip(names, estimated, measured, strict=True)}
    print(*(f"{ratio:.2f} {name}" for name, ratio in ratios.items()), sep="\n")
    assert ratios == pytest.approx(dict.fromkeys(names, 1), abs=0.2)
    assert estimated[0] < estimated[1]
    assert measured[0] < measured[1]
