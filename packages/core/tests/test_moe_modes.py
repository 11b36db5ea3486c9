"""One rank's MoE under PyTorch's modes, defaults and threads, and over a long life."""

import copy
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from tileweave import MegaMoe, mega_moe
from tileweave_plan import Plan
from tileweave_plan.cache import PLANS_KEPT
from tileweave_testing.accuracy import BACKENDS, DEVICE
from tileweave_testing.moe_cases import assert_same_bits, moe_case

CASE = moe_case(5, 16, 8, 2, device=DEVICE, lowest_id=-1, limit=1.0)
backends = pytest.mark.parametrize("backend", BACKENDS)


def of_x(x):
    return mega_moe(x, CASE.ids, CASE.weights, *CASE.experts)


def test_a_step_on_the_cpu_loads_neither_triton_nor_a_framework():
    code = """
import sys, torch, tileweave
x, ids, weights = torch.ones(3, 8), torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1)
tileweave.MegaMoe(8, 4, 2, 1)(x, ids, weights).sum().backward()
print(sorted({"triton", "megatron", "deepspeed", "transformers", "torch_npu"} & {*sys.modules}))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr


@pytest.mark.parametrize("leaf", range(4))
def test_a_second_derivative_is_refused(leaf):
    y, leaves = CASE.start()
    grad = torch.autograd.grad(y, leaves, CASE.dy, create_graph=True)[leaf]
    assert torch.equal(grad, [*CASE.run().values()][1 + leaf])
    with pytest.raises(RuntimeError, match="differentiate twice through mega_moe"):
        torch.autograd.grad(grad.square().sum() + y.sum(), leaves[0])


def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        of_x(forward_ad.make_dual(CASE.x, CASE.dy))


@backends
def test_a_retained_graph_gives_the_same_gradients_again(backend):
    y, leaves = CASE.start(backend=backend)
    torch.autograd.grad(y, leaves, -CASE.dy, retain_graph=True)
    CASE.check(CASE.finish(y, leaves))


@backends
def test_training_follows_inference_mode(backend):
    case = moe_case(5, 24, 8, 2, device=DEVICE)
    with torch.inference_mode():
        y = mega_moe(case.x, case.ids, case.weights, *case.experts, backend=backend)
    assert torch.equal(y, case.run(backend=backend)["y"])


@backends
def test_expanded_inputs_and_weights(backend):
    x, weights, dy, *experts = (
        tensor[:1].expand_as(tensor) for tensor in (CASE.x, CASE.weights, CASE.dy, *CASE.experts)
    )
    case = replace(CASE, x=x, weights=weights, dy=dy, experts=tuple(experts))
    case.check(case.run(backend=backend))


@pytest.mark.parametrize("leading", [(), (0, 3), (3, 0)])
def test_no_leading_axis_or_an_empty_one(leading):
    x, ids, weights, dy = (
        tensor[0].expand(*leading, -1) for tensor in (CASE.x, CASE.ids, CASE.weights, CASE.dy)
    )
    case = replace(CASE, x=x, ids=ids, weights=weights, dy=dy)
    torch.testing.assert_close(case.run(), case.reference(), check_dtype=False)


@backends
def test_the_default_dtype_and_device_change_nothing(backend):
    case = moe_case(5, 16, 16, 2, device=DEVICE)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            results = case.run(backend=backend)
    finally:
        torch.set_default_dtype(torch.float32)
    case.check(results)


def test_a_backward_inside_autocast_keeps_the_forwards_dtype():
    y, leaves = CASE.start(backend="torch")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = CASE.finish(y, leaves)
    assert_same_bits(results, CASE.run(backend="torch"))


def test_meta_tensors_are_refused_by_name():
    with pytest.raises(ValueError, match="meta tensors hold no data"):
        moe_case(device="meta").run()


def test_a_tracer_sees_one_operator():
    traced = make_fx(of_x)(CASE.x)
    assert "tileweave.moe_forward" in traced.code
    assert torch.equal(traced(CASE.dy), of_x(CASE.dy))


def test_a_used_module_can_be_copied_and_pickled():
    module, inputs = MegaMoe(16, 8, 2, 2, device=DEVICE), (CASE.x, CASE.ids, CASE.weights)
    y = module(*inputs)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(*inputs), y)


def test_threads_share_plans_and_nothing_else():
    cases = [moe_case(9 + seed, 20, 12, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: case.run(), cases))
    for case, result in zip(cases, results, strict=True):
        assert_same_bits(result, case.run())


def test_ever_new_shapes_do_not_pile_up_plans_or_tensors():
    def alive_after(sizes):
        for hidden in sizes:
            moe_case(2, hidden, 2, 1, 1).run()
        gc.collect()
        kinds = [type(each) for each in gc.get_objects()]
        return kinds.count(Plan), kinds.count(torch.Tensor)

    plans, tensors = alive_after(range(1, PLANS_KEPT))
    more_plans, more_tensors = alive_after(range(PLANS_KEPT, PLANS_KEPT + 20))
    assert more_plans <= plans
    assert more_tensors <= tensors
