"""Megatron-LM's own command line, training loop and checkpoints, with `--spec` as the change."""

from functools import partial

import pytest
import torch

from tileweave_testing.megatron_lm import SPEC, own_model, pretrain

EP2 = "--expert-model-parallel-size 2"
SHARDED = "--moe-ffn-hidden-size 16 --use-distributed-optimizer"
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
MEGATRONS = f"{SPEC}_megatron_dispatch"
BUCKETS = "--overlap-grad-reduce --overlap-param-gather"
MUON = "--optimizer muon --lr 0.01"
FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --no-gradient-reduce-div-fusion"
ZERO_3 = f"{FSDP} --clip-grad 0 --data-parallel-sharding-strategy optim_grads_params"
UNSTACKED = {"TileweaveSequentialMLP"}


def run(*flags, **keywords):
    return pretrain(*flags, **keywords)[0]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("spec", "form", "kinds", "call"),
    [
        (SPEC, "", UNSTACKED, "mega_moe"),
        full(SPEC, RESHARDABLE, {"RoutedExperts"}, "mega_moe"),
        full(MEGATRONS, "", UNSTACKED, "grouped_experts"),
        full(MEGATRONS, RESHARDABLE, UNSTACKED, "grouped_experts"),
    ],
)
def test_a_job_resumes_with_the_spec_and_goes_back(tmp_path, spec, form, kinds, call):
    first, second = tmp_path / "stock", tmp_path / "tileweave"
    job = partial(run, SHARDED, EP2, form, num_ranks=2)
    expected, experts, *_ = job("--save", first, "--save-interval 1")
    assert experts == {"SequentialMLP"}

    resumed, experts, calls, _ = job(
        spec, "--load", first, "--ckpt-step 1 --save", second, "--save-interval 2 --exit-interval 2"
    )
    assert (experts, calls) == (kinds, {call})
    assert resumed == pytest.approx(expected[1:2], rel=1e-5)
    for changes in (spec, ""):
        assert job(changes, "--load", second)[0] == pytest.approx(expected[2:], rel=1e-5)


def test_stacked_experts_refuse_optimizer_state_in_memory_order_and_load_its_weights(tmp_path):
    expected, *_ = run(SHARDED, "--save", tmp_path, "--save-interval 3")
    job = partial(run, SHARDED, SPEC, RESHARDABLE, "--load", tmp_path, "--ckpt-step 3")
    with pytest.raises(AssertionError, match="'dp_reshardable' optimizer state follows the order"):
        job()
    losses, experts, *_ = job("--no-load-optim")
    assert experts == {"RoutedExperts"}
    assert losses == pytest.approx(expected[-2:], rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("spec", "flags", "call", "reason"),
    [
        (SPEC, f"{EP2} {MUON} --muon-fp32-matmul-prec high", "mega_moe", "--optimizer muon"),
        (SPEC, f"{EP2} {SHARDED} {ZERO_3}", "grouped_experts", "--use-megatron-fsdp"),
        full(MEGATRONS, f"{MUON} --muon-fp32-matmul-prec high", "grouped_experts", ""),
        full(SPEC, f"{EP2} {SHARDED} {MUON} --bf16", "mega_moe", "--optimizer muon"),
        full(
            MEGATRONS,
            f"{SHARDED} {MUON} --bf16 {BUCKETS} --moe-router-topk 4",
            "grouped_experts",
            "",
        ),
        full(SPEC, f"{SHARDED} {ZERO_3} --fsdp-double-buffer", "grouped_experts", "fsdp"),
        full(
            SPEC,
            f"{SHARDED} {FSDP} --data-parallel-sharding-strategy optim_grads",
            "grouped_experts",
            "fsdp",
        ),
        full(SPEC, f"{EP2} {ZERO_3} --megatron-fsdp-version 2", "grouped_experts", "fsdp"),
    ],
)
def test_muon_and_fsdp_train_as_with_stock(spec, flags, call, reason):
    expected, *_ = run(flags, num_ranks=2)
    losses, _, calls, log = run(spec, flags, num_ranks=2)
    assert losses == pytest.approx(expected, rel=1e-2 if "--bf16" in flags else 1e-5)
    assert calls == {call}
    assert any(reason in line for line in log)


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        f"{MUON} --muon-fp32-matmul-prec high",
        f"{ZERO_3} {SHARDED}",
        f"{ZERO_3} --megatron-fsdp-version 2",
    ],
    ids=["muon", "fsdp", "fsdp_2"],
)
def test_fused_mhc_trains_as_stock_under_a_scripts_own_model(flags):
    job = partial(run, EP2, flags, "--enable-mhc-connections", num_ranks=2)
    expected, *_ = job(provider=partial(own_model, False))
    losses, _, calls, _ = job(provider=partial(own_model, True))
    assert losses == pytest.approx(expected, rel=1e-5)
    assert "mega_mhc" in calls


@pytest.mark.full
def test_a_dense_checkpoint_is_upcycled_as_for_stock(tmp_path):
    dense, stock = tmp_path / "dense", partial(own_model, False)
    run("--train-iters 1 --save-interval 1 --save", dense, has_experts=False, provider=stock)
    job = partial(run, EP2, "--moe-use-upcycling --save-interval 9 --load", dense, num_ranks=2)
    expected, *_ = job("--save", tmp_path / "stock", provider=stock)
    losses, experts, *_ = job("--save", tmp_path / "ours", provider=partial(own_model, True))
    assert experts == UNSTACKED
    assert (tmp_path / "ours/iter_0000001").is_dir(), "only upcycling saves this step"
    assert losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(("spec", "kinds"), [(SPEC, {"RoutedExperts"}), full(MEGATRONS, UNSTACKED)])
def test_a_stage_that_holds_only_a_prediction_layer_is_swapped(spec, kinds):
    flags = f"""--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Ett|mL
        --mtp-num-layers 1 --untie-embeddings-and-output-weights {SHARDED}"""
    _, (expected, *_) = pretrain(flags, num_ranks=2)
    (_, first, *_), (losses, last, *_) = pretrain(spec, flags, num_ranks=2)
    assert first == last == kinds
    assert len(losses) == 8
    assert losses == pytest.approx(expected, rel=1e-5)


def test_the_spec_follows_the_flags_for_mhc_and_dense_layers():
    losses, *_ = run(SPEC, SHARDED, "--enable-mhc-connections --moe-layer-freq [1,0]")
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.full
def test_saved_activations_include_the_experts(tmp_path):
    losses, _, calls, _ = run(
        SPEC, "--save-interval 9 --save-activations-interval 4 --save", tmp_path
    )
    [saved] = (tmp_path / "activations").rglob("*.pth")
    assert any("local_experts.3.linear_fc1" in name for name in torch.load(saved)["model_chunk0"])
    assert calls == {"grouped_experts"}
    assert losses == pytest.approx(run()[0], rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("flags", [f"{SPEC}_megatron_experts", SPEC], ids=["named", "auto"])
def test_mhc_alone_is_swapped_and_the_job_saves(flags, tmp_path):
    layout = "--moe-mlp-glu-interleave-size 8 --bf16" * (flags == SPEC)
    more = "--enable-mhc-connections --hidden-dropout 0 --logging-level 40 --save-interval 4 --save"
    losses, experts, calls, [message] = run(flags, layout, SHARDED, more, tmp_path)
    assert (experts, calls) == ({"SequentialMLP"}, {"mega_mhc", "mhc_post_mix"})
    assert "swapped mHC; left the routed experts" in message
    assert losses[-1] < losses[0] - 0.5
