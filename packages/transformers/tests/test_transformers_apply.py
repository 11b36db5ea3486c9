import copy
import io

import pytest
import torch
import transformers
from transformers.integrations.moe import use_experts_implementation

import tileweave_transformers
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.adapters import watch_calls
from tileweave_testing.transformers_cases import (
    assert_same_results,
    results,
    tiny_model,
    token_batch,
)

FAMILIES = ["mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v4", "granitemoe"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_the_eager_model(family, calls):
    eager, ours = tiny_model(family), tiny_model(family)
    assert tileweave_transformers.apply(ours) is ours
    assert ours.get_experts_implementation()[""] == "tileweave"
    assert list(ours.state_dict()) == list(eager.state_dict())
    expected = results(eager)
    assert not calls
    assert_same_results(results(ours), expected)
    assert calls.count("mega_moe") == (1 if family == "deepseek_v3" else 2)
    assert calls.count("mega_mhc") == (4 if family == "deepseek_v4" else 0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    ours = tileweave_transformers.apply(tiny_model("deepseek_v4"))
    ours.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_results(results(ours), results(tiny_model("deepseek_v4")))


def test_generation_and_recorded_outputs_do_not_change():
    eager = tiny_model("deepseek_v4").eval()
    ours = tileweave_transformers.apply(tileweave_transformers.apply(copy.deepcopy(eager)))
    expected, actual = (m(token_batch(0), output_hidden_states=True) for m in (eager, ours))
    for states in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert_matches(*states)
    generated = [
        m.generate(token_batch(0), max_new_tokens=4, do_sample=False) for m in (eager, ours)
    ]
    assert torch.equal(*generated)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"])
def test_bfloat16_and_autocast_are_as_accurate_as_eager(family, tmp_path):
    def logits(model):
        return model(token_batch(0), use_cache=False).logits

    # With every expert chosen, rounding cannot change the routes.
    exact = tiny_model(family, num_experts_per_tok=4)
    exact.save_pretrained(tmp_path)
    narrow = type(exact).from_pretrained(
        tmp_path, dtype=torch.bfloat16, experts_implementation="eager"
    )
    expected = logits(exact)
    for model, autocast in ((narrow, False), (exact, True)):
        with torch.autocast("cpu", enabled=autocast):
            eager_error = relative_error(logits(model), expected)
            error = relative_error(logits(tileweave_transformers.apply(model)), expected)
        assert error < 1.5 * eager_error


def test_a_saved_model_is_a_stock_model_and_can_be_loaded_by_name(tmp_path, calls):
    ours = tileweave_transformers.apply(tiny_model("mixtral"))
    ours.save_pretrained(tmp_path)
    assert "tileweave" not in (tmp_path / "config.json").read_text()
    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = results(load(tmp_path, experts_implementation="eager"))
    assert_same_results(results(load(tmp_path, experts_implementation="tileweave")), expected)
    assert calls == ["mega_moe"] * 2


def test_a_converted_layer_can_be_pickled():
    layer = tileweave_transformers.apply(tiny_model("deepseek_v4")).model.layers[0]
    stored = io.BytesIO()
    torch.save(layer, stored)
    assert type(torch.load(io.BytesIO(stored.getvalue()), weights_only=False)) is type(layer)


def test_transposed_weights_and_the_id_for_no_route():
    @use_experts_implementation(is_transposed=True)
    class Transposed(torch.nn.Module):
        def __init__(self, config, source):
            super().__init__()
            self.gate_up_proj = source.gate_up_proj.mT.contiguous()
            self.down_proj = source.down_proj.mT.contiguous()
            self.act_fn = source.act_fn

    eager, ours = tiny_model("mixtral"), tileweave_transformers.apply(tiny_model("mixtral"))
    source = eager.model.layers[0].mlp.experts
    routes = torch.randn(3, 32), torch.tensor([[0, 4], [4, 4], [3, 1]]), torch.rand(3, 2)
    assert_matches(Transposed(ours.config, source)(*routes), source(*routes))


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("has_gate", False, "no up_proj tensor"),
        ("has_bias", True, "no gate_up_proj_bias tensor"),
        ("act_fn", transformers.activations.ACT2FN["mish"], "MishActivation or 'mish'"),
        ("act_fn", torch.nn.PReLU(), "has parameters"),
        ("_apply_gate", lambda z: torch.nn.SiLU()(z[:, :1]).clamp(max=7) * z[:, 1:], "_apply_gate"),
    ],
)
def test_other_experts_are_refused_by_name_and_nothing_changes(attribute, value, reason):
    model = tiny_model("mixtral")
    setattr(model.model.layers[1].mlp.experts, attribute, value)
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.experts \(MixtralExperts\).*{reason}"):
        tileweave_transformers.apply(model)
    assert model.get_experts_implementation()[""] == "eager"


def test_dense_models_are_refused():
    with pytest.raises(ValueError, match="model=LlamaForCausalLM"):
        tileweave_transformers.apply(tiny_model("llama"))
    with pytest.raises(TypeError, match="loaded transformers model"):
        tileweave_transformers.apply("mistralai/Mixtral-8x7B-v0.1")


def test_a_backend_that_cannot_run_is_an_error():
    with pytest.raises(ValueError, match="abacus"):
        tileweave_transformers.apply(tiny_model("mixtral"), backend="abacus")


def test_fp8_reaches_the_experts_and_leaves_the_weights_alone():
    eager, ours, keywords = tiny_model("mixtral"), tiny_model("mixtral"), {}
    tileweave_transformers.apply(ours, fp8="blockwise")
    with watch_calls(keywords):
        logits = [model(token_batch(0)).logits for model in (ours, eager)]
    assert keywords["fp8"] == "blockwise"
    assert 1e-5 < relative_error(*logits) < 0.2
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=0, atol=0)
