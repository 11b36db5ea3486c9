"""A model that is changed or compiled after the swap has stock's values, and a true log."""

import copy

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.transformers_cases import (
    assert_same_results,
    results,
    tiny_model,
    token_batch,
)
from tileweave_transformers import apply


def experts_of(model):
    return model.model.layers[1].mlp.experts


def warnings_in(log):
    return [line for line in log if line.startswith("WARNING")]


@pytest.mark.parametrize("apply_first", [False, True])
def test_ligers_experts_are_named(apply_first, calls, log, monkeypatch):
    from liger_kernel.transformers import monkey_patch, swiglu
    from transformers.integrations.liger import apply_liger_kernel
    from transformers.models.mixtral import modeling_mixtral

    def liger(model):
        others = ("rope", "rms_norm", "cross_entropy", "fused_linear_cross_entropy")
        apply_liger_kernel(model, dict.fromkeys(others, False))

    def forward(self, hidden_states, *routes):  # Liger's own needs a GPU.
        return hidden_states

    forward.__module__, model = swiglu.__name__, tiny_model("mixtral")
    monkeypatch.setattr(monkey_patch.LigerExperts, "forward", forward)
    monkeypatch.setattr(modeling_mixtral, "MixtralExperts", modeling_mixtral.MixtralExperts)
    for step in (apply, liger) if apply_first else (liger, apply):
        step(model)
    model(token_batch(0))
    [warning] = warnings_in(log)
    assert not calls
    assert "MixtralExperts has a forward from liger_kernel" in warning
    assert ("liger_kernel_config={'swiglu': False}" if apply_first else "nothing;") in warning


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda layer: setattr(layer.mlp, "forward", lambda x: x), "MoeBlock has a forward from"),
        (lambda layer: setattr(layer, "mlp", torch.nn.Identity()), "Identity has taken the place"),
        (
            lambda layer: setattr(layer.mlp.experts.config, "_experts_implementation", "eager"),
            "is set to 'eager'",
        ),
    ],
)
def test_other_ways_round_the_kernels_are_named(change, named, log):
    model = apply(tiny_model("mixtral"))
    change(model.model.layers[1])
    model(token_batch(0))
    [warning] = warnings_in(log)
    assert named in warning


def test_llama_4_can_be_loaded_by_name(tmp_path, calls, log):
    (stock := tiny_model("llama4_text")).save_pretrained(tmp_path)
    ours = type(stock).from_pretrained(tmp_path, experts_implementation="tileweave")
    assert_same_results(results(ours), results(stock))
    assert calls == ["mega_moe"] * 2
    assert not log


def test_a_model_that_ignores_the_name_says_so(log):
    tiny_model("jetmoe", experts="tileweave", kv_channels=8)
    assert "does not use transformers' experts interface" in warnings_in(log)[0]


CHANGES = {
    "limit": ("gpt_oss", lambda experts: setattr(experts, "limit", 0.25), 2),
    "alpha": ("gpt_oss", lambda experts: setattr(experts, "alpha", 3), 2),
    "v4_limit": ("deepseek_v4", lambda experts: setattr(experts, "limit", 0.25), 2),
    "function": ("mixtral", lambda experts: setattr(experts, "act_fn", torch.nn.ReLU()), 2),
    "unknown": ("mixtral", lambda experts: setattr(experts, "act_fn", torch.nn.Mish()), 1),
    "patched": ("mixtral", lambda experts: setattr(experts.act_fn, "forward", torch.sin), 1),
    "gate": ("gpt_oss", lambda experts: setattr(experts, "_apply_gate", lambda z: z[:, ::2]), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_activation_that_changes_after_apply_is_followed(name, calls, log):
    family, change, num_calls = CHANGES[name]
    stock, ours = (tiny_model(family, experts="batched_mm") for _ in range(2))
    before = apply(ours)(token_batch(0)).logits
    for model in (stock, ours):
        change(experts_of(model))
    calls.clear()
    expected = results(stock)
    assert_same_results(results(ours), expected)
    assert relative_error(before, expected["logits"]) > 1e-3
    assert calls.count("mega_moe") == num_calls
    assert bool(warnings_in(log)) == (num_calls == 1)


def test_a_hook_on_all_modules_fires(calls, log):
    def halve(module, inputs, output):
        return output / 2 if type(module).__name__.endswith(("RMSNorm", "Activation")) else None

    stock, ours = tiny_model("deepseek_v4"), apply(tiny_model("deepseek_v4"))
    with FlopCounterMode(display=False):  # Its hooks only count.
        ours(token_batch(0))
    assert (calls.count("mega_mhc"), warnings_in(log)) == (4, [])
    with torch.nn.modules.module.register_module_forward_hook(halve):
        assert_same_results(results(ours), results(stock))


def compiled_block(block):
    torch.compiler.reset()
    return torch.compile(block, fullgraph=True, backend="aot_eager")


def assert_same_block(ours, stock):
    x = torch.randn(2, 5, 32, requires_grad=True)
    found = []
    for block in (ours, stock):
        y = block(x)
        y = y[0] if isinstance(y, tuple) else y
        trained = [weight for weight in block.parameters() if weight.requires_grad]
        found.append([y, *torch.autograd.grad(y.square().sum(), [x, *trained])])
    for actual, expected in zip(*found, strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_model_loaded_by_name_compiles_to_one_graph(has_lora, tmp_path):
    (stock := tiny_model("mixtral")).save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    ours = load(tmp_path, experts_implementation="tileweave")
    for model in (ours, stock) * has_lora:
        torch.manual_seed(1)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        lora = peft.LoraConfig(
            target_parameters=targets, target_modules=[], init_lora_weights=False
        )
        peft.inject_adapter_in_model(lora, model)
    graphs = []
    torch.compiler.reset()
    whole = torch.compile(ours, fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward)
    assert_same_results({"logits": results(whole)["logits"]}, {"logits": results(stock)["logits"]})
    [graph] = graphs
    assert graph.print_readable(print_output=False).count("tileweave.moe_forward") == 2
    assert_same_block(compiled_block(ours.model.layers[1].mlp), stock.model.layers[1].mlp)


@pytest.mark.full
def test_a_compiled_model_follows_a_new_limit_and_says_what_it_leaves(log):
    stock = tiny_model("gpt_oss")
    ours = apply(copy.deepcopy(stock))
    torch.compiler.reset()
    block = torch.compile(ours.model.layers[1].mlp, backend="aot_eager")
    for limit in (7.0, 0.5, 0.25, 0.125):
        experts_of(ours).limit = experts_of(stock).limit = limit
        assert_same_block(block, stock.model.layers[1].mlp)
    ours = apply(tiny_model("mixtral", experts="batched_mm"))
    experts_of(ours).act_fn.register_forward_hook(lambda *_: None)
    torch.compile(ours.model.layers[1].mlp, backend="eager")(torch.randn(1, 3, 32))
    assert "act_fn has a hook" in log[-1]
