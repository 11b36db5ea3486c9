"""Although the kernels add into `main_grad`, every gradient arrives once, as with stock experts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tileweave_testing.megatron_cases import (
    assert_same_training,
    case,
    names,
    run_ranks,
    run_selected,
    train_both,
)
from tileweave_testing.megatron_settings import BUCKETS, GROUPED

MEGATRONS = {"options": {"dispatch": "megatron"}}
DELAYED = {"unchecked": {"overlap_dispatch_backward_with_experts_wgrad": True}}


def expert_weights(model):
    return [weight for name, weight in model.named_parameters() if ".experts." in name]


def penalty(model):
    """A term of the loss that reads the weights outside the experts."""
    weights = expert_weights(model)
    model.register_forward_hook(lambda _, __, loss: loss + sum(w.square().sum() for w in weights))


def halved_gradients(model):
    for weight in expert_weights(model):
        weight.register_hook(lambda grad: grad / 2)


def hook_in_every_second_microbatch(model):
    linear, hooks = model.decoder.layers[0].mlp.experts.local_experts[0].linear_fc1, []

    def switch(*_):
        if hooks:
            hooks.pop().remove()
        else:
            hooks.append(linear.register_forward_hook(lambda *_: None))

    model.register_forward_hook(switch)


def small(change, **settings):
    return case(num_layers=1, mhc=False, change=change, **{"ddp": BUCKETS} | settings)


CASES = {
    "penalty": small(penalty),
    "tensor_hooks": small(halved_gradients, **MEGATRONS),
    "stock_between_ours": small(hook_in_every_second_microbatch, **MEGATRONS),
}
MORE_CASES = {
    "penalty_megatrons": small(penalty, **MEGATRONS),
    "penalty_without_overlap": small(penalty, ddp={}),
    "tensor_hooks_stacked": small(halved_gradients),
}


@pytest.fixture(scope="module")
def one_rank(request):
    return run_selected(request, 1, train_both, CASES | MORE_CASES)


@pytest.mark.parametrize("name", names(CASES, MORE_CASES))
def test_training_matches_stock(one_rank, name):
    [(stock, swapped)] = one_rank(name)
    assert_same_training(stock, swapped)


def layer_of(swapped, **settings):
    from tileweave_testing.megatron_job import Job

    job = Job(small(None, **settings), swapped)
    return job, job.models[0].decoder.layers[0].mlp


def change_a_weight_between_the_passes(rank):
    for options in ({}, {"stack_experts": False}, {"dispatch": "megatron"}):
        _, layer = layer_of(True, options=options)
        y, _ = layer(torch.randn(8, 2, 32, requires_grad=True))
        with torch.no_grad():
            [*layer.experts.parameters()][-1].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_weight_that_changes_between_the_passes_is_an_error():
    run_ranks(1, change_a_weight_between_the_passes)


def return_a_real_gradient(rank):
    from tileweave_megatron.weights import stacked

    _, layer = layer_of(True, **MEGATRONS)
    first, _ = matrices = layer.experts.matrices()
    with stacked(*matrices) as stacks:
        assert stacks.main_grads
        loss = stacks.weights[0].square().sum()
    for weight, grad in zip(first, torch.autograd.grad(loss, first), strict=True):
        torch.testing.assert_close(grad, 2 * weight)
        assert not weight.grad_added_to_main_grad


@pytest.mark.full
def test_a_gradient_that_comes_through_autograd_reaches_its_own_expert():
    run_ranks(1, return_a_real_gradient)


class _Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not operator._schema.is_mutable
        if is_new and not operator.is_view:
            self.sizes.append(result.numel())
        return result


def finish_delayed_gradients(rank):
    from tileweave_testing.megatron_stand_ins import engine_layers

    for settings in ({}, GROUPED):
        with engine_layers():
            _, layer = layer_of(True, **settings, **DELAYED)
        y, _ = layer.experts(torch.randn(4, 32), torch.tensor([1, 1, 1, 1]), torch.rand(4))
        y.sum().backward()
        weights = [*layer.experts.parameters()]
        assert not any(weight.main_grad.any() for weight in weights)
        with _Allocations() as made:
            layer.experts.backward_dw()
        assert all(weight.main_grad.any() and weight.grad is None for weight in weights)
        assert max(made.sizes) < weights[-1].numel()


def test_backward_dw_allocates_nothing_of_a_weights_size():
    run_ranks(1, finish_delayed_gradients)
