"""Under other libraries' wrappers and hooks, before or after `apply`, the values are stock's."""

import copy

import accelerate
import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quantize_

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.transformers_cases import (
    assert_same_results,
    results,
    tiny_model,
    token_batch,
)
from tileweave_transformers import apply


def with_peft(**settings):
    def wrap(model, folder):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_a_proj"], init_lora_weights=False, **settings)
        model = peft.get_peft_model(model, config)
        for name, weight in model.named_parameters():
            if "modules_to_save" in name:  # So that the frozen copy gives other values.
                weight.data.add_(0.1 * torch.randn_like(weight))
        return model

    return wrap


def on_disk(model, folder):
    names = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    places = dict.fromkeys([*names, "lm_head", "model.layers.0"], "cpu")
    return accelerate.dispatch_model(model, places | {"model.layers.1": "disk"}, offload_dir=folder)


def changed(name, change):
    """Changes one module of the last layer. What `change` returns, if a module, takes its place."""

    def wrap(model, folder):
        path = f"model.layers.1.{name}".rstrip(".")
        if isinstance(new := change(model.get_submodule(path)), torch.nn.Module):
            model.set_submodule(path, new)
        return model

    return wrap


def halve(value):
    return tuple(map(halve, value)) if isinstance(value, tuple) else value / 2


def hook(module):
    module.register_forward_hook(lambda _, inputs, output: halve(output))


def pre_hook(module):
    module.register_forward_pre_hook(lambda _, inputs: (inputs[0].roll(1, -1), *inputs[1:]))


def backward_hook(module):
    module.register_full_backward_hook(lambda _, grads, __: halve(grads))


def patch(module):
    forward = module.forward
    module.forward = lambda *args, **keywords: halve(forward(*args, **keywords))


def subclass(module):
    class Halved(type(module)):
        def forward(self, *args, **keywords):
            return halve(super().forward(*args, **keywords))

    module.__class__ = Halved


def parametrized(name):
    return lambda module: parametrize.register_parametrization(module, name, torch.nn.Tanh())


def other_epsilon(norm):
    norm.variance_epsilon = 0.5


def int8(model, folder=None):
    names = [name for name, _ in model.named_parameters() if ".1.mlp.experts." in name]
    quantize_(model, FqnToConfig(dict.fromkeys(names, Int8WeightOnlyConfig())), filter_fn=None)
    assert type(model.get_parameter(names[0])).__name__ == "Int8Tensor"
    return model


# Each wrapper, the mega_mhc and mega_moe calls that remain of 4 and 2, and what the log names.
WRAPPERS = {
    "saved_connection": (with_peft(modules_to_save=["attn_hc"]), 4, 2, "ModulesToSaveWrapper"),
    "saved_norm": (with_peft(modules_to_save=["input_layernorm"]), 4, 2, "ModulesToSaveWrapper"),
    "saved_experts": (with_peft(modules_to_save=["mlp.experts"]), 4, 2, None),
    "lora_experts": (with_peft(target_parameters=["gate_up_proj", "down_proj"]), 4, 2, None),
    "on_disk": (on_disk, 4, 2, "has a replaced forward"),
    "norm_hook": (changed("input_layernorm", hook), 4, 2, "input_layernorm has a hook"),
    "norm_backward_hook": (changed("input_layernorm", backward_hook), 4, 2, "has a hook"),
    "norm_subclass": (changed("post_attention_layernorm", subclass), 4, 2, "is a Halved"),
    "norm_parametrized": (changed("input_layernorm", parametrized("weight")), 4, 2, "Parametrized"),
    "connection_hook": (changed("ffn_hc", hook), 4, 2, "ffn_hc has a hook"),
    "connection_pre_hook": (changed("ffn_hc", pre_hook), 4, 2, "ffn_hc has a hook"),
    "connection_checkpointed": (changed("ffn_hc", checkpoint_wrapper), 4, 2, "CheckpointWrapper"),
    "connection_patched": (changed("attn_hc", patch), None, 2, "has a replaced forward"),
    "inner_norm_hook": (changed("ffn_hc.input_norm", hook), 3, 2, "input_norm has a hook"),
    "inner_norm_epsilon": (changed("ffn_hc.input_norm", other_epsilon), 4, 2, None),
    "layer_patched": (changed("", patch), 4, 2, ""),
    "layer_subclass": (changed("", subclass), 4, 2, ""),
    "activation_hook": (changed("mlp.experts.act_fn", hook), 4, 1, "act_fn has a hook"),
}


@pytest.mark.parametrize("apply_first", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_model_gives_stocks_values(name, apply_first, tmp_path, calls, log):
    wrap, num_mhc, num_moe, named = WRAPPERS[name]
    expected = results(wrap(tiny_model("deepseek_v4"), tmp_path / "stock"))
    model = tiny_model("deepseek_v4")
    model = wrap(apply(model), tmp_path) if apply_first else apply(wrap(model, tmp_path))
    with torch.no_grad():
        model(token_batch(0), use_cache=False)
    assert calls.count("mega_moe") == num_moe
    assert num_mhc in (None, calls.count("mega_mhc"))
    assert_same_results(results(model), expected)
    warnings = [line for line in log if line.startswith("WARNING")]
    assert named in " ".join(warnings) if named is not None else not warnings


def test_a_device_map_given_to_from_pretrained(tmp_path):
    stock = tiny_model("deepseek_v4")
    stock.save_pretrained(tmp_path)
    places = on_disk(copy.deepcopy(stock), tmp_path / "first").hf_device_map
    model = type(stock).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "to")
    with torch.no_grad():
        assert (
            relative_error(apply(model)(token_batch(0)).logits, stock(token_batch(0)).logits) < 1e-4
        )


def test_int8_experts_are_refused_by_apply_and_left_to_transformers_after_it(calls, log):
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.*gate_up_proj .* Int8Tensor"):
        apply(int8(tiny_model("mixtral")))
    stock, ours = int8(tiny_model("mixtral")), int8(apply(tiny_model("mixtral")))
    with torch.no_grad():
        assert relative_error(ours(token_batch(0)).logits, stock(token_batch(0)).logits) < 1e-4
    assert calls == ["mega_moe"]
    assert "Int8Tensor" in log[-1]


@pytest.mark.parametrize(
    ("tokens", "gate_up", "down"),
    [
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, torch.float32),
    ],
)
def test_experts_of_another_dtype_than_the_model(tokens, gate_up, down, calls):
    def run(model):
        experts = model.model.layers[0].mlp.experts
        experts.gate_up_proj.data = experts.gate_up_proj.data.to(gate_up)
        experts.down_proj.data = experts.down_proj.data.to(down)
        torch.manual_seed(0)
        x = torch.randn(24, 32, dtype=tokens, requires_grad=True)
        weights, ids = torch.rand(24, 4).topk(2)
        y = experts(x, ids, weights)
        return y, *torch.autograd.grad(y, (x, *experts.parameters()), torch.randn_like(y))

    stock, ours = (tiny_model("mixtral", tokens, "grouped_mm") for _ in range(2))
    for actual, expected in zip(run(apply(ours)), run(stock), strict=True):
        assert actual.dtype == expected.dtype
        is_exact = actual.dtype == gate_up == torch.float32
        assert relative_error(actual, expected) < (1e-5 if is_exact else 1e-2)
    assert ours(token_batch(0)).logits.dtype == tokens
    assert calls == ["mega_moe"] * 3


def test_gradients_arrive_in_stocks_order():
    """ZeRO 2 sums buckets by position, and a hook on one rank makes that rank call a module."""

    def order(model):
        names = []
        for name, weight in model.named_parameters():
            weight.register_post_accumulate_grad_hook(lambda _, name=name: names.append(name))
        results(model)
        return names

    stock, ours = (tiny_model("deepseek_v4", experts="grouped_mm") for _ in range(2))
    assert order(apply(ours)) == order(stock)


def test_the_checks_do_not_break_a_compiled_graph():
    model = apply(tiny_model("deepseek_v4"))
    layer = model.model.layers[1]
    del layer.self_attn
    layer.self_attn = lambda hidden_states, **_: (hidden_states, None)
    hook(layer.input_layernorm)
    streams = torch.randn(2, 3, 4, 32)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert relative_error(compiled(streams), layer(streams)) < 1e-5


def test_one_line_says_what_was_swapped_and_what_was_left(log):
    apply(tiny_model("deepseek_v4"))
    model = changed("input_layernorm", hook)(tiny_model("deepseek_v4"), None)
    model.model.layers[0].extra = type("OtherHyperConnection", (torch.nn.Module,), {})()
    apply(model)(token_batch(0))
    swapped = "tileweave_transformers swapped experts: 2, hyper-connections: 4, decoder layers: 2"
    assert log == [
        f"INFO {swapped}; left nothing",
        f"WARNING {swapped}; left model.layers.0.extra (OtherHyperConnection is no boundary "
        "that MegaMhc computes), model.layers.1 (input_layernorm has a hook)",
    ]
