"""`mega_moe` as PyTorch's tools see it: autograd's saved tensors, the compiler, CUDA graphs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tileweave import mega_moe
from tileweave.moe.checks import checked_options
from tileweave.moe.ops import flatten, moe_backward, moe_forward
from tileweave_bench.harness.timing import saved_bytes
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.moe_cases import assert_same_bits, moe_case

BACKENDS = [
    "torch",
    *(name for name in BACKENDS if name == "native"),
    pytest.param("triton", marks=[] if DEVICE.type == "cuda" else pytest.mark.full),
]
COMPILER = "inductor" if DEVICE.type == "cuda" else "aot_eager"


@pytest.mark.parametrize("backend", BACKENDS)
def test_opcheck(backend):
    case = moe_case(experts=2, device=DEVICE)
    x, weights, *experts = (t.requires_grad_() for t in (case.x, case.weights, *case.experts))
    options = flatten(
        checked_options("EOI", "swiglu", 1.0, backend, "auto", None, names=("w1", "w2"))
    )
    arguments = (x, case.ids, weights, experts, [], True, *options)
    assert {*torch.library.opcheck(moe_forward, arguments).values()} == {"SUCCESS"}
    _, z, routing = moe_forward(*arguments)
    x, weights, *experts = (t.detach() for t in (x, weights, *experts))
    grads = [torch.zeros_like(weight) for weight in experts]
    arguments = (case.dy, x, weights, z, routing, experts, grads, True, False, *options)
    assert {*torch.library.opcheck(moe_backward, arguments).values()} == {"SUCCESS"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiles_as_one_graph_for_any_token_count(backend):
    torch.compiler.reset()
    compiled = torch.compile(mega_moe, fullgraph=True, dynamic=True, backend=COMPILER)
    for tokens in (9, 21):
        case = moe_case(tokens, experts=2, device=DEVICE)
        with torch._dynamo.config.patch(error_on_recompile=tokens > 9):
            results = case.run(compiled, backend=backend, swiglu_limit=2.0)
        replace(case, limit=2.0).check(results)


def test_compiled_backward_adds_into_main_grads():
    torch.compiler.reset()
    case = moe_case(device=DEVICE)
    main_grads = [torch.zeros_like(weight) for weight in case.experts]
    compiled = torch.compile(mega_moe, fullgraph=True, backend=COMPILER)
    for _ in range(2):
        case.start(compiled, main_grads=main_grads)[0].backward(case.dy)
    assert_matches(main_grads[1], 2 * case.reference()["dw2"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_gives_the_same_bits(reentrant):
    case = moe_case(device=DEVICE)

    def recomputed(*tensors, **keywords):
        return checkpoint(partial(mega_moe, **keywords), *tensors, use_reentrant=reentrant)

    y, leaves = case.start(recomputed)
    y.backward(case.dy)
    for leaf, expected in zip(leaves, [*case.run().values()][1:], strict=True):
        assert torch.equal(leaf.grad, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_x_z_and_the_routing_are_kept(backend):
    tokens, hidden, width, top_k = 128, 128, 64, 2
    case = moe_case(tokens, hidden, width, 2, top_k, dtype=torch.bfloat16, device=DEVICE)
    kept = saved_bytes(lambda: case.start(backend=backend), list(case.experts))
    needed = 2 * tokens * hidden + 4 * tokens * top_k * width
    assert needed < kept <= 1.1 * needed


@pytest.mark.gpu
@pytest.mark.parametrize("launch", ["megakernel", "staged"])
def test_a_captured_step_follows_new_routing(launch):
    case, other = (
        moe_case(300, 256, 128, 8, dtype=torch.bfloat16, device=DEVICE, seed=seed)
        for seed in range(2)
    )
    case.run(launch=launch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        case.run(launch=launch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = case.run(launch=launch)
    case.ids.copy_(other.ids)
    graph.replay()
    assert_same_bits(captured, case.run(launch=launch))
    case.check(captured)
