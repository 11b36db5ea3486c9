"""MegaMoe in AutoEP's layers, and Hugging Face models under the engine."""

import itertools

import pytest
import torch
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
from deepspeed.moe.ep_experts import register_expert_activation
from deepspeed.utils import safe_get_full_fp32_param

import tileweave_transformers
from tileweave_deepspeed import replace_autoep
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.adapters import assert_a_skipped_layer_is_noticed, watch_log
from tileweave_testing.deepspeed_cases import make_engine, sgd, start_deepspeed
from tileweave_testing.ranks import run_ranks
from tileweave_testing.transformers_cases import tiny_model, token_batch

# Partitions even the smallest weights, and gathers none ahead of its module's call.
NOTHING_KEPT = {
    "param_persistence_threshold": 0,
    "prefetch_bucket_size": 0,
    "max_reuse_distance": 0,
}


def engine_for(model, stage, ep=None, autoep=None, **config):
    if ep:
        config["expert_parallel"] = {"enabled": True, "autoep_size": ep, **(autoep or {})}
    if stage == 3:
        config["zero_optimization"] = {f"stage3_{key}": v for key, v in NOTHING_KEPT.items()}
    return make_engine(model, stage, gradient_clipping=1.0, **config)


def full_weights(engine):
    weights = dict(engine.module.named_parameters())
    if engine.zero_optimization_stage() == 3:
        return {name: safe_get_full_fp32_param(weight) for name, weight in weights.items()}
    return {name: weight.detach().clone() for name, weight in weights.items()}


def fit(engine, data_rank, steps=range(2), length=12):
    before, losses = full_weights(engine), []
    for step in steps:
        tokens = token_batch(10 * step + data_rank, 1, length)
        loss = engine(tokens, labels=tokens, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    changes = {name: weight - before[name] for name, weight in full_weights(engine).items()}
    return torch.stack(losses), changes


def assert_same_training(actual, expected, label):
    assert_matches(actual[0], expected[0], name=f"{label}: losses")
    for name, update in actual[1].items():
        assert relative_error(update, expected[1][name]) < 2e-3, f"{label}: {name}"


def _matches_autoep(rank, cases):
    start_deepspeed()
    for family, ep, stage in cases:
        stock = engine_for(tiny_model(family), stage, ep)
        ours = replace_autoep(engine_for(tiny_model(family), stage, ep))
        assert list(ours.state_dict()) == list(stock.state_dict())
        assert_same_training(fit(ours, rank), fit(stock, rank), f"{family}, ep {ep}, ZeRO {stage}")
        layer, stock_layer = (engine.module.model.layers[1].mlp for engine in (ours, stock))
        assert type(layer) is not AutoEPMoELayer
        assert torch.equal(layer.tokens_per_expert, stock_layer.tokens_per_expert)


def test_training_matches_autoep():
    cases = [("mixtral", 2, 0), ("qwen3_moe", 2, 2), ("deepseek_v3", 2, 3), ("mixtral", 1, 3)]
    run_ranks(2, _matches_autoep, cases)


@pytest.mark.full
def test_training_matches_autoep_on_four_ranks():
    run_ranks(4, _matches_autoep, list(itertools.product(["qwen3_moe"], [2], [1, 3])))


def _other_activations(rank):
    start_deepspeed()
    for name in ("geglu_tanh", "swiglu_clamped", "swiglu_oai"):
        autoep = {"expert_activation": name}
        stock, ours = (engine_for(tiny_model("mixtral"), 0, 1, autoep) for _ in range(2))
        assert_same_training(fit(replace_autoep(ours), 0), fit(stock, 0), name)


def test_every_activation_of_autoep():
    run_ranks(1, _other_activations)


def _resumes_under_zero_3(rank, folder):
    start_deepspeed()
    unbroken = replace_autoep(engine_for(tiny_model("mixtral"), 3, 2))
    fit(unbroken, rank)
    unbroken.save_checkpoint(folder, "two")
    expected = fit(unbroken, rank, range(2, 4))
    ours, stock = (engine_for(tiny_model("mixtral"), 3, 2) for _ in range(2))
    for engine in (replace_autoep(ours), stock):
        engine.load_checkpoint(folder, "two")
    torch.testing.assert_close(fit(ours, rank, range(2, 4)), expected, rtol=0, atol=0)
    assert_same_training(fit(stock, rank, range(2, 4)), expected, "stock")


@pytest.mark.full
def test_zero_3_checkpoints_resume_exactly_and_load_into_autoep(tmp_path):
    run_ranks(2, _resumes_under_zero_3, str(tmp_path))


def _different_experts_under_zero_3(rank):
    def build():
        model = tiny_model("mixtral")
        model.model.embed_tokens.weight.data[:, 0] = torch.linspace(50, -50, 256)
        for layer in model.model.layers:
            layer.mlp.gate.weight.data[:, 0] = torch.tensor([1, 1, -1, -1])
        return model

    start_deepspeed()
    tokens = torch.stack([torch.arange(8), 255 - torch.arange(8)])
    alone = build()
    alone(tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
    sgd(alone.parameters()).step()
    applied = engine_for(tileweave_transformers.apply(build()), 3)
    for engine in (applied, replace_autoep(engine_for(build(), 3, 1))):
        engine.backward(engine(tokens[rank, None], labels=tokens[rank, None]).loss)
        engine.step()
    counts = engine.module.model.layers[0].mlp.tokens_per_expert.tolist()
    assert counts == [[8, 8, 0, 0], [0, 0, 8, 8]][rank]
    experts = "model.layers.0.mlp.experts"
    expected = alone.get_parameter(f"{experts}.down_proj")
    assert_matches(full_weights(applied)[f"{experts}.down_proj"], expected)
    assert_matches(full_weights(engine)[f"{experts}.w2"], expected)
    for trained in (applied, engine):
        assert_matches(trained(tokens).logits, alone(tokens).logits)


def test_ranks_that_use_different_experts_equal_one_process_under_zero_3():
    run_ranks(2, _different_experts_under_zero_3)


def _folded(rank):
    start_deepspeed()
    for ep, stage in ((2, 0), (2, 2)):
        config = {"tensor_parallel": {"autotp_size": 2}}
        stock, ours = (engine_for(tiny_model("mixtral"), stage, ep, **config) for _ in range(2))
        actual, expected = fit(replace_autoep(ours), 0, length=11), fit(stock, 0, length=11)
        assert_same_training(actual, expected, f"ZeRO {stage}")


@pytest.mark.full
def test_autoep_folded_with_autotp():
    run_ranks(2, _folded)


def _skips_a_layer(rank):
    start_deepspeed()
    model = replace_autoep(engine_for(tiny_model("mixtral"), 0, 2)).module
    layers, x = model.model.layers, torch.randn(1, 4, model.config.hidden_size)
    assert_a_skipped_layer_is_noticed(rank, [layer.mlp for layer in layers], x)


def test_a_rank_that_skips_a_layer_stops_every_rank():
    run_ranks(2, _skips_a_layer)


def _refusals(rank):
    start_deepspeed()
    with pytest.raises(ValueError, match="has no AutoEP layer"):
        replace_autoep(tiny_model("mixtral"))
    register_expert_activation("sine", lambda gate, up, alpha, limit: gate.sin() * up)
    for key, value in (("score_apply", "pre"), ("expert_activation", "sine")):
        with pytest.raises(ValueError, match=f"layers.0.mlp.*{key}='{value}'"):
            replace_autoep(engine_for(tiny_model("mixtral"), 0, 1, {key: value}))

    def renamed(self, states):
        return states

    def with_a_new_feature(self, hidden_states):
        return self.drop_some_tokens(hidden_states)

    engine = engine_for(tiny_model("mixtral"), 0, 1)
    for name, method, complaint in [
        ("_finalize_output", renamed, "_finalize_output"),
        ("_forward", with_a_new_feature, "drop_some_tokens"),
        ("forward", with_a_new_feature, "does not call _forward"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(AutoEPMoELayer, name, method)
            with pytest.raises(RuntimeError, match=f"private interface.*{complaint}"):
                replace_autoep(engine)
    assert type(engine.module.model.layers[0].mlp) is AutoEPMoELayer


def test_what_cannot_be_replaced_is_refused():
    run_ranks(1, _refusals)


def _deepseek_v4(rank):
    start_deepspeed()
    for stage in (2, 3):
        # The eager experts call a module for each expert in use, which ZeRO-3 refuses.
        stock = engine_for(tiny_model("deepseek_v4", experts="batched_mm"), stage)
        ours = engine_for(tileweave_transformers.apply(tiny_model("deepseek_v4")), stage)
        with watch_log() as log:
            assert_same_training(fit(ours, rank), fit(stock, rank), f"ZeRO {stage}")
        assert log == [], "ZeRO's own hooks leave every call fused"
    model = tileweave_transformers.apply(tiny_model("deepseek_v4"))
    losses, _ = fit(engine_for(model, 3, dtype=torch.bfloat16), rank)
    assert losses.isfinite().all()
    assert model.model.layers[0].attn_hc.fn.dtype == torch.float32


@pytest.mark.full
def test_an_applied_deepseek_v4_trains_under_zero_2_and_3():
    run_ranks(2, _deepseek_v4)
