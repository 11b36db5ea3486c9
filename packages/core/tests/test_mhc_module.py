"""`MegaMhc`: its parameters, and whole chains against the reference and against transformers."""

import copy

import pytest
import torch

from tileweave import MegaMhc, mega_mhc, mhc_post_mix
from tileweave_kernels.reference.mhc import mhc_reference, post_mix_reference
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.mhc_cases import mhc_case

backends = pytest.mark.parametrize("backend", BACKENDS)


def chain_of(backend):
    modules = [MegaMhc(16, num_iters=2, backend=backend, device=DEVICE) for _ in range(2)]
    for seed, module in enumerate(modules):
        inputs = mhc_case(1, 16, seed=seed).inputs._asdict()
        module.load_state_dict({name: inputs[name] for name in module.state_dict()})
    return modules


def run_chain(modules, embedding, shifted):
    state = modules[0].open(embedding, shifted)
    for module in modules:
        residual, pre, post, mix, block_input = module(*state)
        state = (block_input.tanh(), residual, pre if shifted else None, post, mix)
    return modules[-1].close(*state)


def reference_chain(modules, embedding, shifted):
    """Opens as the model defines it, with a zero output and an identity matrix."""
    identity = torch.eye(4).to(embedding).expand(*embedding.shape[:-1], 4, 4)
    output, residual = torch.zeros_like(embedding), torch.stack([embedding] * 4, -2)
    pre, post, mix = identity[..., 0], torch.zeros_like(identity[..., 0]), identity
    for module in modules:
        residual, pre, post, mix, block_input = mhc_reference(
            output, residual, pre if shifted else None, post, mix, *module.parameters(), num_iters=2
        )
        output = block_input.tanh()
    streams = post_mix_reference(output, residual, post, mix)
    return (pre[..., None] * streams).sum(-2) if shifted else streams.mean(-2)


@backends
@pytest.mark.parametrize("shifted", [False, True], ids=["classic", "shifted"])
def test_a_chain_from_opening_to_closing(backend, shifted):
    modules, sample = chain_of(backend), mhc_case((2, 3), 16, device=DEVICE)
    results = []
    for run, dtype in ((run_chain, torch.float32), (reference_chain, torch.float64)):
        embedding = sample.inputs.previous_output.detach().to(dtype).requires_grad_()
        output = run(modules, embedding, shifted)
        leaves = [embedding, *(x for module in modules for x in module.parameters())]
        grads = torch.autograd.grad(output, leaves, sample.grads.block_input.to(dtype))
        results.append([output, *grads])
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("shifted", [False, True], ids=["classic", "shifted"])
def test_a_compiled_chain(shifted):
    modules, embedding = chain_of("auto"), mhc_case(3, 16, device=DEVICE).inputs.previous_output
    compiled = torch.compile(run_chain, fullgraph=True, backend="aot_eager")
    actual, expected = (
        torch.autograd.grad(run(modules, embedding, shifted).square().sum(), modules[0].phi)[0]
        for run in (compiled, run_chain)
    )
    assert_matches(actual, expected)


@backends
def test_it_matches_transformers_deepseek_v4(backend):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

    case = mhc_case((2, 3), 16, opens=True, norm=False, device=DEVICE)
    connection = stock.DeepseekV4HyperConnection(stock.DeepseekV4Config(hidden_size=16))

    def theirs(residual, phi, alpha, bias):
        parameters = {"fn": phi, "scale": alpha, "base": bias}
        post, mix, summed = torch.func.functional_call(connection, parameters, residual)
        # The line with which its decoder layer finishes a sublayer.
        return post, mix, summed, post[..., None] * summed.tanh()[..., None, :] + mix.mT @ residual

    def ours(residual, *parameters):
        streams, _, post, mix, summed = mega_mhc(
            None, residual, None, None, None, *parameters, None, backend=backend
        )
        return post, mix, summed, mhc_post_mix(summed.tanh(), streams, post, mix, backend=backend)

    results = []
    for function in (ours, theirs):
        leaves = [x.clone().requires_grad_() for x in case.inputs if x is not None]
        outputs = function(*leaves)
        grads = torch.autograd.grad(outputs, leaves, (*case.grads[2:], case.grads.new_residual))
        results.append([*outputs, *grads])
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize(
    "cast", [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.to(DEVICE).bfloat16()]
)
def test_casting_a_model_leaves_the_coefficients_in_fp32(cast):
    model = torch.nn.ModuleList(chain_of("auto"))
    before = copy.deepcopy(model[0])
    dtype = cast(model)[0].norm_weight.dtype
    assert dtype != torch.float32
    run_chain(model, torch.randn(3, 16, device=DEVICE, dtype=dtype), False).sum().backward()
    for name in ("phi", "alpha", "bias"):
        assert torch.equal(getattr(model[0], name), getattr(before, name))
        assert getattr(cast(model)[0], name).grad.dtype == torch.float32


def test_it_can_be_built_on_meta_and_filled_later():
    module = MegaMhc(16, 2, norm=False, device="meta").to_empty(device="cpu")
    module.reset_parameters()
    assert list(module.state_dict()) == ["phi", "alpha", "bias"]
    assert module(*module.open(torch.randn(3, 16)))[-1].isfinite().all()


@backends
@pytest.mark.parametrize("shifted", [False, True], ids=["classic", "shifted"])
def test_a_chain_with_no_sublayers_is_the_identity(backend, shifted):
    module = MegaMhc(16, backend=backend, device=DEVICE)
    embedding = torch.randn(3, 16, device=DEVICE, requires_grad=True)
    output = module.close(*module.open(embedding, shifted))
    assert_matches(output, embedding)
    assert_matches(torch.autograd.grad(output, embedding, output)[0], embedding)
