"""Under other libraries' wrappers and hooks, DeepSpeed's layers keep stock's values."""

import accelerate
import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import tileweave_transformers
from tileweave_deepspeed import MoE, replace_autoep, replace_moe
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.adapters import watch_calls, watch_log
from tileweave_testing.deepspeed_cases import Net, batch, make_engine, start_deepspeed, train
from tileweave_testing.ranks import run_ranks
from tileweave_testing.transformers_cases import tiny_model, token_batch


def experts_of(model):
    return model.layers[1].deepspeed_moe.experts.deepspeed_experts


def squash(module):
    return module.register_forward_hook(lambda _, inputs, output: output.tanh())


def lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=r"layers\.1\..*up_proj", init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def checkpointed(model):
    experts_of(model)[0] = checkpoint_wrapper(experts_of(model)[0])


def patched(model):
    routed = model.layers[1].deepspeed_moe
    routed.forward = lambda *inputs, forward=routed.forward: 2 * forward(*inputs)


def int8(model):
    quantize_(experts_of(model), Int8WeightOnlyConfig())


WRAPPERS = {
    "lora": lora,
    "hook": lambda model: squash(experts_of(model)[1].up_proj),
    "hook_on_all": lambda model: squash(model.layers[1].deepspeed_moe.experts),
    "offloaded": lambda model: accelerate.cpu_offload(experts_of(model)[0], "cpu"),
    "parametrized": lambda model: parametrize.register_parametrization(
        experts_of(model)[0].down_proj, "weight", torch.nn.Tanh()
    ),
    "checkpointed": checkpointed,
    "patched": patched,
}


def assert_same(actual, expected, label=""):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 2e-3, f"{label}: {name}"


def results(model):
    x = batch(0, 0, 32).requires_grad_()
    loss = model(x)
    if any(weight.is_meta for weight in model.parameters()):
        return {"loss": loss}  # Offloaded linear layers have no backward.
    loss.backward()
    return {"x": x.grad} | {n: w.grad for n, w in model.named_parameters() if w.grad is not None}


@pytest.mark.parametrize("replace_first", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapped_experts_give_stocks_values(name, replace_first):
    stock, ours = Net(), Net()
    steps = (replace_moe, WRAPPERS[name])
    WRAPPERS[name](stock)
    with watch_log() as log, watch_calls() as calls:
        for step in steps if replace_first else reversed(steps):
            step(ours)
        assert_same(results(ours), results(stock))
    assert calls, "the layer that is not wrapped still runs on MegaMoe"
    assert any(line.startswith("WARNING") for line in log) == (len(calls) == 1)


def each_expert(name, value):
    return lambda model: [setattr(expert, name, value) for expert in experts_of(model)]


def new_biases(model):
    for expert in experts_of(model):
        expert.down_proj.bias = torch.nn.Parameter(torch.ones(64))


@pytest.mark.parametrize(
    ("change", "num_calls"),
    [
        (each_expert("act", torch.nn.functional.gelu), 2),
        (each_expert("act", torch.tanh), 1),
        (lambda model: setattr(experts_of(model)[2], "act", torch.relu), 1),
        (new_biases, 2),
    ],
)
def test_experts_that_change_after_replace_moe_give_stocks_values(change, num_calls):
    stock, ours = Net(), replace_moe(Net())
    ours(batch(0, 0))
    change(stock), change(ours)
    with watch_log() as log, watch_calls() as calls:
        assert_same(results(ours), results(stock))
    assert len(calls) == num_calls
    assert any("MegaMoe lacks" in line for line in log) == (num_calls == 1)


def test_a_weight_that_changes_between_the_passes_is_an_error():
    model = replace_moe(Net())
    loss = model(batch(0, 0))
    with torch.no_grad():
        experts_of(model)[2].down_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_int8_experts_are_refused_by_replace_moe_and_left_to_deepspeed_after_it():
    stock, ours = Net(), replace_moe(Net())
    for model in (stock, ours):
        int8(model)
    assert relative_error(ours(batch(0, 0)), stock(batch(0, 0))) < 1e-5
    with pytest.raises(ValueError, match=r"layers\.1.*quantised to Int8Tensor"):
        replace_moe(stock)


def test_one_line_says_what_was_swapped_and_what_was_left():
    model = Net()
    squash(experts_of(model)[0])
    with watch_log() as log:
        replace_moe(Net())
        replace_moe(model)(batch(0, 0))
    assert log == [
        "INFO tileweave_deepspeed swapped MoE layers: 2; left nothing",
        "WARNING tileweave_deepspeed swapped MoE layers: 1; left layers.1 (an expert has a hook)",
    ]


def test_a_layer_returns_to_mega_moe_when_a_hook_is_removed():
    model = Net(moe=MoE)
    with watch_calls() as calls:
        with squash(experts_of(model)[0]):
            model(batch(0, 0))
        model(batch(0, 0))
    assert len(calls) == 1 + 2


def updates(engine, step):
    before = {name: weight.detach().clone() for name, weight in engine.named_parameters()}
    step(engine)
    return {name: weight.detach() - before[name] for name, weight in engine.named_parameters()}


def _moe_with_a_hook_on_one_rank(rank):
    start_deepspeed()

    def run(ep, *steps):
        model = Net(ep)
        for step in steps:
            step(model)
        return updates(make_engine(model, 2), lambda engine: train(engine, [batch(0, rank)]))

    def hook(model):
        return rank == 0 and squash(experts_of(model)[1].up_proj)

    for ep in (1, 2):
        expected = run(ep, hook)
        for steps in ((hook, replace_moe), (replace_moe, hook)):
            with watch_log() as log, watch_calls() as calls:
                assert_same(run(ep, *steps), expected, f"ep {ep}")
            assert calls == ["mega_moe"]
            assert ["an expert has a hook", "on another rank"][rank] in log[-1]

    engine, keywords = make_engine(Net(2, moe=MoE, capacity=64, timeout=30), 2), {}
    with squash(experts_of(engine.module)[0]), pytest.raises(ValueError, match="has a hook since"):
        engine(batch(0, rank))
    with watch_calls(keywords):
        engine(batch(0, rank))
    assert (keywords["capacity"], keywords["timeout"]) == (64, 30)
    lora(engine.module)
    with pytest.raises(ValueError, match=r"change the experts before deepspeed\.init"):
        engine(batch(0, rank))
    with pytest.raises(ValueError, match="capacity=1"):
        make_engine(replace_moe(Net(2), capacity=1))(batch(0, rank))


def test_ranks_leave_a_layer_together():
    run_ranks(2, _moe_with_a_hook_on_one_rank)


def language_step(rank):
    def step(engine):
        tokens = token_batch(rank, 1)
        engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
        engine.step()

    return step


def _autoep(rank, ep):
    start_deepspeed()

    def run(*steps):
        config = {"expert_parallel": {"enabled": True, "autoep_size": ep}}
        engine = make_engine(tiny_model("mixtral"), 2, **config)
        for step in steps:
            step(engine)
        return updates(engine, language_step(rank))

    def hook(engine):
        return rank == 0 and squash(engine.module.model.layers[1].mlp.experts)

    def offload_hook(engine):
        experts = engine.module.model.layers[1].mlp.experts
        accelerate.hooks.add_hook_to_module(experts, accelerate.hooks.AlignDevicesHook("cpu"))

    def replace(engine):
        replace_autoep(engine, capacity=64, timeout=30)

    again = [replace] if ep > 1 else []
    for wrap in (hook, offload_hook):
        expected, keywords = run(wrap), {}
        for steps in ((wrap, replace), (replace, wrap, *again)):
            with watch_log() as log, watch_calls(keywords) as calls:
                assert_same(run(*steps), expected, wrap.__name__)
            assert calls == ["mega_moe"]
            assert log[-1].startswith("WARNING")
        assert (keywords["capacity"], keywords["timeout"]) == (64, 30)
    if ep > 1:
        with pytest.raises(ValueError, match=r"replaced forward\. Call replace_autoep again"):
            run(replace, offload_hook)


@pytest.mark.full
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_autoep_experts_with_hooks(num_ranks):
    run_ranks(num_ranks, _autoep, num_ranks)


class RoundingGemm(torch.nn.Module):
    """What a quantiser puts in the place of `experts.grouped_mm`, from DeepSpeed 0.20.4 on."""

    def forward(self, x, weight, offsets, trans_b=True):
        return torch._grouped_mm(x.round(decimals=1), weight.mT, offsets.int())


def _autoep_with_changed_experts(rank):
    start_deepspeed()

    def quantise(experts):
        experts.grouped_mm = RoundingGemm()

    def new_limit(experts):
        experts.activation_limit = 0.25

    def output(*steps):
        autoep = {"enabled": True, "autoep_size": 1, "expert_activation": "swiglu_clamped"}
        engine = make_engine(tiny_model("mixtral"), expert_parallel=autoep)
        layer = engine.module.model.layers[0].mlp
        for step in steps:
            step(engine if step is replace_autoep else layer.experts)
        return layer(batch(0, 0)[None, :, :32])

    for change, named in ((quantise, "grouped_mm is a RoundingGemm"), (new_limit, None)):
        expected = output(change)
        for steps in ((change, replace_autoep), (replace_autoep, change)):
            with watch_log() as log, watch_calls() as calls:
                assert relative_error(output(*steps), expected) < 1e-5
            assert bool(calls) == (named is None)
            assert (named or "left nothing") in log[-1]


def test_autoep_experts_that_are_not_plainly_stocks_are_left_and_a_new_limit_is_followed():
    run_ranks(1, _autoep_with_changed_experts)


def _autoep_with_wider_experts(rank):
    start_deepspeed()
    config = {"expert_parallel": {"enabled": True, "autoep_size": 1}}
    model = tiny_model("mixtral", num_experts_per_tok=4)
    engine = make_engine(model, dtype=torch.bfloat16, **config)
    layer, x = engine.module.model.layers[0].mlp, torch.randn(1, 12, 32).bfloat16()
    layer.experts.float()
    expected = layer(x)
    replace_autoep(engine)
    assert layer(x).dtype == expected.dtype
    assert relative_error(layer(x), expected) < 2e-2


def test_fp32_autoep_experts_in_a_bf16_model():
    run_ranks(1, _autoep_with_wider_experts)


def _deepseek_v4_watched_on_one_rank(rank):
    start_deepspeed()

    def run(model):
        layer = model.model.layers[0]
        for module in (layer.input_layernorm, layer.ffn_hc, layer.mlp.experts.act_fn):
            if rank == 0:
                module.register_forward_hook(lambda *_: None)
        return updates(make_engine(model, 2), language_step(rank))

    stock, ours = (tiny_model("deepseek_v4", experts="grouped_mm") for _ in range(2))
    assert_same(run(tileweave_transformers.apply(ours)), run(stock))


def test_zero_2_pairs_the_right_gradients_when_one_rank_has_hooks():
    run_ranks(2, _deepseek_v4_watched_on_one_rank)
