"""The distinct combinations of settings in Megatron-MoE-ModelZoo's `best_practice` launch lines.

All use grouped experts, the distributed optimizer and Megatron's default checkpoint format.
"""

import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from tileweave_testing.adapters import watch_log
from tileweave_testing.megatron_cases import assert_same_training, case, run_selected
from tileweave_testing.megatron_lm import SPEC, command_line, pretrain
from tileweave_testing.megatron_settings import (
    BF16,
    BUCKETS,
    DROP_AND_PAD,
    GROUPED,
    graphs,
    offloads,
    selective,
    train_on_stand_ins,
)

DEEPEP = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepep"}
HYBRIDEP = DEEPEP | {"moe_flex_dispatcher_backend": "hybridep"}
OVERLAP = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True}
FP8 = {"fp8": "e4m3", "fp8_recipe": "blockwise", "moe_router_padding_for_quantization": True}
FP8_PARAMETERS = FP8 | {"fp8_param": True}
MXFP8 = FP8_PARAMETERS | {"fp8_recipe": "mxfp8"}
ROUTER, ATTENTION = ("moe_router", "moe_preprocess"), graphs("attn")
GRAPHS, ACT = graphs("attn", *ROUTER), selective("moe_act", "layernorm")
LONG = {"context_parallel_size": 2}

LINES = {
    "mixtral": {},
    "mixtral_dropping": DROP_AND_PAD,
    "qwen3": DEEPEP | ACT,
    "qwen3_long": DEEPEP | ACT | LONG,
    "qwen3_attention_graph": DEEPEP | ATTENTION,
    "qwen3_overlap": DEEPEP | OVERLAP | ACT,
    "qwen3_overlap_router_graph": DEEPEP | OVERLAP | ACT | graphs(*ROUTER),
    "qwen3_graphs": HYBRIDEP | GRAPHS,
    "qwen3_mxfp8_graphs": HYBRIDEP | MXFP8 | GRAPHS,
    "qwen3_mxfp8_long": HYBRIDEP | MXFP8 | ACT | LONG,
    "qwen3_mxfp8_offload": HYBRIDEP
    | MXFP8
    | OVERLAP
    | ACT
    | GRAPHS
    | offloads("expert_fc1", "moe_act")
    | {"delay_offload_until_cuda_graph": True},
    "deepseek_fp8_overlap": DEEPEP | FP8_PARAMETERS | OVERLAP | selective("mlp"),
    "deepseek_fp8_long": DEEPEP | FP8 | selective("moe", "mlp", "layernorm"),
    "deepseek_mxfp8_overlap": DEEPEP | MXFP8 | OVERLAP | selective("mlp"),
    "deepseek_mxfp8_graphs": HYBRIDEP | MXFP8 | GRAPHS | selective("mlp"),
}
OTHERS = {
    "engine_grouped": ACT,
    "fp8": FP8_PARAMETERS,
    "fp4": {"fp4": "e2m1"},
    "latent": {"moe_latent_size": 256},
    "offload": offloads("core_attn", "attn_proj", "expert_fc1", "moe_act"),
    "offload_layers": {"cpu_offloading_num_layers": 1},
    "graph_router": GRAPHS,
    "graph_moe": graphs("attn", "moe") | DROP_AND_PAD,
    "local_graph_attention": graphs("attn", impl="local"),
    "local_graph_layer": graphs(impl="local") | DROP_AND_PAD,
    "graph_iteration": graphs(impl="full_iteration") | DROP_AND_PAD,
}
"""What else needs a GPU. One is enough for these."""

EP2_MHC = "--expert-model-parallel-size 2 --enable-mhc-connections"
NEEDS_ENGINE = {"fp8", "fp8_recipe", "fp8_param", "moe_router_padding_for_quantization"}
FLAGS = {"fp8": "fp8_format", "fp4": "fp4_format", "fp8_param": "fp8_param_gather"}


def on_cpu(settings, **more):
    late = NEEDS_ENGINE | ({"delay_wgrad_compute"} if "cuda_graph_impl" in settings else set())
    checked = {name: value for name, value in settings.items() if name not in late}
    unchecked = {name: value for name, value in settings.items() if name in late}
    return case(ep=2, mhc=False, **BF16 | GROUPED | checked, unchecked=unchecked, **more)


def flags_of(settings):
    flags = ["--moe-grouped-gemm --use-distributed-optimizer"]
    for name, value in settings.items():
        values = value if isinstance(value, list) else [] if value is True else [value]
        flags += [f"--{FLAGS.get(name, name).replace('_', '-')}", *map(str, values)] * (value != [])
    flags += ["--te-rng-tracker --no-check-for-nan-in-loss-and-grad"] * (
        "cuda_graph_impl" in settings
    )
    return " ".join(flags)


@pytest.mark.parametrize("mhc", [False, True])
@pytest.mark.parametrize("name", LINES)
def test_a_line_is_accepted_unchanged(name, mhc):
    from tileweave_megatron import with_tileweave
    from tileweave_testing.megatron_job import transformer_config
    from tileweave_testing.megatron_specs import SPECS

    config = transformer_config(enable_mhc_connections=mhc)
    spec = SPECS["layer"](config)
    vars(config).update(settings := LINES[name])
    with watch_log() as log:
        with_tileweave(spec, config)
    [message], recipe = log, settings.get("fp8_recipe")
    swapped, _, left = message.partition("; left ")
    keeps = {"cuda_graph_impl", "moe_token_dispatcher_type", *OVERLAP}.intersection(settings)
    assert ("the routed experts" in swapped) == (recipe != "mxfp8")
    assert ("the token dispatcher" in swapped) == (not keeps)
    assert ("fp8_recipe='mxfp8'" in left) == (recipe == "mxfp8")
    assert recipe == "mxfp8" or all(f"{name}={settings[name]!r}" in left for name in keeps)
    assert ("run in blockwise FP8" in left) == (recipe == "blockwise")
    # Megatron refuses mHC beside these two itself.
    assert ("mHC" in swapped) == (mhc and not {"cuda_graph_impl", *OVERLAP} <= keeps)


@pytest.fixture(scope="module")
def two_ranks(request):
    keywords = {"options": {"experts": "tileweave"}, "ddp": BUCKETS}
    cases = {name: on_cpu(settings, **keywords) for name, settings in LINES.items()}
    return run_selected(request, 2, train_on_stand_ins, cases)


@pytest.mark.full
@pytest.mark.parametrize("name", LINES)
def test_a_line_trains_as_stock_over_stand_ins(two_ranks, name):
    for stock, swapped, calls, *_ in two_ranks(name):
        assert_same_training(stock, swapped)
        assert calls == {"mega_moe" if name.startswith("mixtral") else "grouped_experts"}


def test_megatron_knows_the_flags_of_the_gpu_tests(monkeypatch):
    from megatron.training.arguments import parse_args

    everything = {name: value for each in (LINES | OTHERS).values() for name, value in each.items()}
    monkeypatch.setattr(sys, "argv", command_line(flags_of(everything | GRAPHS), "cuda"))
    assert parse_args().fp8 == "e4m3"


@pytest.mark.gpu
@pytest.mark.parametrize("name", LINES)
def test_pretrain_on_2_gpus(name):
    compare_with_stock(LINES[name], 2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OTHERS)
def test_pretrain_on_1_gpu(name):
    compare_with_stock(OTHERS[name], 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["graph_router", "local_graph_attention"])
def test_mhc_in_partial_graphs_on_1_gpu(name):
    """Stock's specs have no mHC, so the peer is ours without graphs."""
    skip_unless_it_can_run(OTHERS[name], 1)
    job = partial(pretrain, SPEC, "--enable-mhc-connections", device="cuda")
    (expected, *_), (losses, _, calls, _) = (job(flags_of(each))[0] for each in ({}, OTHERS[name]))
    assert "mega_mhc" in calls
    assert losses == pytest.approx(expected, rel=1e-2)


@pytest.mark.gpu
def test_mixtral_with_overlapped_mhc_on_2_gpus():
    """Stock's mHC fails under that schedule, so the peer is ours on the ordinary one."""
    skip_unless_it_can_run(OVERLAP, 2)
    job = partial(pretrain, SPEC, EP2_MHC, "--global-batch-size 8", num_ranks=2, device="cuda")
    expected, losses = (job(flags_of(settings))[0][0] for settings in ({}, OVERLAP))
    assert losses == pytest.approx(expected, rel=1e-2)


@pytest.mark.full
def test_pretrain_overlaps_with_mhc():
    job = partial(pretrain, SPEC, EP2_MHC, "--bf16 --moe-router-topk 4", num_ranks=2)
    (expected, *_), _ = job("--global-batch-size 8")
    (losses, _, calls, _), _ = job("--global-batch-size 8 --overlap-moe-expert-parallel-comm")
    assert {"grouped_experts", "mega_mhc"} <= calls
    assert losses == pytest.approx(expected, rel=1e-2)


def skip_unless_it_can_run(settings, num_ranks):
    if torch.cuda.device_count() < num_ranks:
        pytest.skip("needs two GPUs")
    for package in (
        "transformer_engine",
        *["deep_ep"] * ("moe_flex_dispatcher_backend" in settings),
    ):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    if (
        "fp4" in settings or settings.get("fp8_recipe") == "mxfp8"
    ) and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs a Blackwell GPU")


def compare_with_stock(settings, num_ranks):
    """Stock's FP8 or FP4 experts round more than ours, so those losses agree less closely."""
    skip_unless_it_can_run(settings, num_ranks)
    flags = f"{flags_of(settings)} --expert-model-parallel-size {num_ranks} --global-batch-size 8"
    (expected, *_), *_ = pretrain(flags, num_ranks=num_ranks, device="cuda")
    is_lacking = "fp4" in settings or settings.get("fp8_recipe") == "mxfp8"
    for spec in (SPEC, f"{SPEC}_tileweave_experts" if is_lacking else f"{SPEC}_megatron_dispatch"):
        (losses, _, calls, _), *_ = pretrain(spec, flags, num_ranks=num_ranks, device="cuda")
        assert bool(calls) == (not is_lacking or spec.endswith("experts"))
        is_quantised = calls and {"fp8", "fp4"} & {*settings}
        assert losses == pytest.approx(expected, rel=5e-2 if is_quantised else 1e-2)
