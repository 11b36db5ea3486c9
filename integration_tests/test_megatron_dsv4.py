"""Megatron's own DeepSeek-V4 HybridModel trains as stock, with every hyper-connection fused."""

import pytest
import torch

from tileweave_testing.adapters import watch_calls
from tileweave_testing.megatron_cases import (
    assert_same_training,
    case,
    names,
    run_ranks,
    run_selected,
)
from tileweave_testing.megatron_settings import (
    BF16,
    BUCKETS,
    DSV4,
    HYBRIDEP,
    graphs,
    selective,
    train_on_stand_ins,
)

RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 2,
}
NVIDIAS = {"fp8_recipe": "mxfp8", "fp8": "e4m3", "moe_mlp_glu_interleave_size": 8}
SPLIT = graphs("attn") | selective("mhc") | {"mhc_recompute_attn_cuda_graph_split": True}


def hook_a_norm_and_a_connection(model):
    first, second = model.decoder.layers[:2]
    for module in (first.inner_layer.input_layernorm, second.inner_layer.pre_mlp_layernorm):
        module.register_forward_hook(lambda _, inputs, output: output / 2)
    model.mtp.layers[0].mtp_model_layer.layers[1].hyper_connection.register_forward_hook(
        lambda _, inputs, output: (output[0].tanh(), *output[1:])
    )


def v4(**settings):
    return case(**DSV4 | {"ep": 2} | settings)


USUAL = {
    "ep2": v4(ddp=BUCKETS),
}
FULL = {
    "bf16": v4(**BF16),
    "heavily_compressed": v4(pattern="HECE/CE", csa_compress_ratios=[128, 0, 4, 0, 4]),
    "two_predictions": v4(pattern="WECE/WE/WE", mtp_num_layers=2, csa_compress_ratios=[0] * 6),
    "recompute_full": v4(**RECOMPUTE),
    "recompute_mhc": v4(**selective("mhc", "layernorm"), mhc_recompute_layer_num=3),
    "hooks": v4(change=hook_a_norm_and_a_connection),
    "hooks_recomputed": v4(change=hook_a_norm_and_a_connection, **selective("mhc")),
    "hybridep": v4(**HYBRIDEP),
    "megatrons_by_name": v4(options={"experts": "megatron"}),
    "megatrons_for_mxfp8": v4(**HYBRIDEP, unchecked=NVIDIAS),
    "graphs": v4(**graphs("attn", "moe_router", "moe_preprocess"), ddp=BUCKETS),
    "graph_attention": v4(**graphs("attn")),
    "graph_router": v4(**graphs("moe_router")),
    "graph_split": v4(**SPLIT),
}


@pytest.fixture(scope="module")
def two_ranks(request):
    return run_selected(request, 2, train_on_stand_ins, USUAL | FULL)


@pytest.mark.parametrize("name", names(USUAL, FULL))
def test_training_matches_stock(two_ranks, name):
    for rank, (stock, swapped, calls, log, _) in enumerate(two_ranks(name)):
        assert_same_training(stock, swapped)
        assert "mega_mhc" in calls
        assert bool(calls & {"mega_moe", "grouped_experts"}) != name.startswith("megatrons")
        shown = [line for line in log if not line.startswith("DEBUG")]
        assert name.startswith("hooks") or len(shown) == (rank == 0)


def count_calls(rank):
    from megatron.core.transformer.hyper_connection import HyperConnectionModule

    from tileweave_testing.megatron_job import Job

    model, normed = Job(case(**DSV4), swapped=True).models[0], []
    HyperConnectionModule.compute_mappings = None  # Every stock read goes through it.
    rms_norm = torch.nn.RMSNorm.forward
    torch.nn.RMSNorm.forward = lambda norm, x: normed.append(norm) or rms_norm(norm, x)
    tokens = torch.arange(16).view(2, 8)
    with watch_calls() as calls:
        model(tokens, tokens % 8, None, labels=tokens, loss_mask=torch.ones(2, 8))
    called = {name.rpartition(".")[2] for name, norm in model.named_modules() if norm in normed}
    return calls.count("mega_mhc"), calls.count("mhc_post_mix"), called


def test_six_sublayers_take_six_calls_with_their_norms_and_a_last_write_for_each_stack():
    [(reads, writes, called_norms)] = run_ranks(1, count_calls)
    assert (reads, writes) == (6, 2)
    assert "final_norm" in called_norms
    assert not called_norms & {"input_layernorm", "pre_mlp_layernorm"}


def round_trip(rank, folder):
    from tileweave_testing.megatron_job import Job

    (ours := Job(v4(), swapped=True)).step(0)
    ours.save(folder)
    stock = Job(v4(), swapped=False, seed=1).load(folder)
    return [job.train(range(1, 3))["losses"] for job in (ours, stock)]


@pytest.mark.full
def test_stock_resumes_its_checkpoint(tmp_path):
    for ours, stock in run_ranks(2, round_trip, tmp_path):
        assert stock == pytest.approx(ours, rel=1e-5)
