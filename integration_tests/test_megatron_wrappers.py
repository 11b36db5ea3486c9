"""Under hooks and wrappers, a swapped Megatron model still trains as the stock one does."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.nn.utils import parametrize

from tileweave_testing.adapters import watch_log
from tileweave_testing.megatron_cases import (
    assert_same_training,
    case,
    names,
    run_ranks,
    run_selected,
    train_both,
)

HYBRID = {"pattern": "*E-", "num_layers": 3}
MEGATRONS, EXPERT = {"options": {"dispatch": "megatron"}}, "mlp.experts.local_experts.2.linear_fc1"
RECOMPUTE = {"recompute_granularity": "selective", "recompute_modules": ["mhc", "layernorm"]}


def changed(name, change, layers=(1,), **settings):
    """What `change` returns, if a module, takes the place of the one it was given."""

    def apply(model):
        for layer in layers:
            path = f"decoder.layers.{layer}.{name}".rstrip(".")
            if isinstance(new := change(model.get_submodule(path)), torch.nn.Module):
                model.set_submodule(path, new)

    return case(change=apply, **{"num_layers": 3} | settings)


def halve(value):
    if isinstance(value, tuple):
        return tuple(map(halve, value))
    return None if value is None else value / 2


def hook(module):
    module.register_forward_hook(lambda _, inputs, output: halve(output))


def layer_hooks(layer):
    def before(_, inputs, keywords):
        if inputs:
            return (inputs[0].tanh(), *inputs[1:]), keywords
        return inputs, keywords | {"hidden_states": keywords["hidden_states"].tanh()}

    layer.register_forward_pre_hook(before, with_kwargs=True)
    hook(layer)


def patch(module):
    module.forward = lambda *inputs, forward=module.forward: halve(forward(*inputs))


def hooked_wrapper(module):
    hook(wrapper := checkpoint_wrapper(module))
    return wrapper


def reentrant(layer):
    return checkpoint_wrapper(layer, CheckpointImpl.REENTRANT)


def new_limit(experts):
    experts.config.activation_func_clamp_value = 0.25


CASES = {
    "new_limit": changed("mlp.experts", new_limit, spec="grouped"),
    "norm_hook_recomputed": changed("pre_mlp_layernorm", hook, **RECOMPUTE),
    "connection_hook": changed("self_attention_hyper_connection", hook),
    "layer_hooks": changed("", layer_hooks),
    "layers_checkpointed": changed("", reentrant, layers=range(3)),
    "expert_wrapped": changed(EXPERT, hooked_wrapper, **MEGATRONS),
    "hybrid_connection_hook": changed("hyper_connection", hook, **HYBRID),
}

MORE_CASES = {
    "norm_hook": changed("input_layernorm", hook),
    "norm_patched": changed("pre_mlp_layernorm", patch),
    "norm_parametrized": changed(
        "input_layernorm",
        lambda norm: parametrize.register_parametrization(norm, "weight", torch.nn.Tanh()),
    ),
    "connection_hook_recomputed": changed("mlp_hyper_connection", hook, **RECOMPUTE),
    "connection_wrapped": changed("mlp_hyper_connection", checkpoint_wrapper),
    "one_layer_checkpointed": changed("", checkpoint_wrapper),
    "one_layer_reentrant": changed("", reentrant, options={"fuse_across_layers": False}),
    "new_limit_megatrons": changed("mlp.experts", new_limit, **MEGATRONS),
    "new_limit_unstacked": changed("mlp.experts", new_limit, options={"stack_experts": False}),
    "expert_hook": changed(EXPERT, hook, **MEGATRONS),
    "expert_parametrized": changed(
        EXPERT,
        lambda linear: parametrize.register_parametrization(linear, "weight", torch.nn.Tanh()),
        **MEGATRONS,
    ),
    "experts_hook": changed("mlp.experts", hook, **MEGATRONS),
    "experts_checkpointed": changed("mlp.experts", checkpoint_wrapper, **MEGATRONS),
    "moe_hook": changed("mlp", hook),
    "hybrid_connection_wrapped": changed("hyper_connection", hooked_wrapper, **HYBRID),
    "hybrid_layer_hooks": changed("", layer_hooks, **HYBRID),
}


@pytest.fixture(scope="module")
def one_rank(request):
    return run_selected(request, 1, train_both, CASES | MORE_CASES)


@pytest.mark.parametrize("name", names(CASES, MORE_CASES))
def test_training_matches_stock(one_rank, name):
    [(stock, swapped)] = one_rank(name)
    assert_same_training(stock, swapped)


def watch_what_has_no_stock_call(rank):
    from tileweave_testing.megatron_job import Job

    def watch(module):
        module.register_forward_hook(lambda *_: None)

    with watch_log() as log:
        Job(changed("mlp.experts", watch), swapped=True).step(0)
        Job(changed("mlp_hyper_connection", watch, options={"shifted": True}), swapped=True).step(0)
    with pytest.raises(ValueError, match=r"the experts has a hook, .* pass dispatch='megatron'"):
        Job(changed(EXPERT, watch, options={"stack_experts": False}), swapped=True).step(0)
    with pytest.raises(ValueError, match=r"linear_fc1 is a CheckpointWrapper, .* dispatch="):
        Job(changed("mlp.experts.linear_fc1", checkpoint_wrapper), swapped=True).step(0)
    with pytest.raises(ValueError, match=r"is a CheckpointWrapper, .* pass dispatch='megatron'"):
        Job(changed(EXPERT, checkpoint_wrapper, options={"stack_experts": False}), True).step(0)
    with pytest.raises(ValueError, match="layer 2 is inside a reentrant checkpoint"):
        Job(changed("", reentrant), swapped=True).step(0)
    return [line for line in log if line.startswith("WARNING")]


def test_what_cannot_get_megatrons_call_is_announced_once_or_refused():
    [(experts, connection)] = run_ranks(1, watch_what_has_no_stock_call)
    assert "mlp.experts has a hook, so it gets (tokens" in experts
    assert "has a hook in the shifted form" in connection
