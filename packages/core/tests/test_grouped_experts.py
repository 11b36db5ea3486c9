"""`grouped_experts` is `mega_moe` on rows whose counts imply their one route."""

import weakref
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

import tileweave
from tileweave import DelayedGrads, backends, grouped_experts, mega_moe
from tileweave.moe.checks import checked_options
from tileweave.moe.ops import flatten, moe_forward
from tileweave_kernels.common.routing import ids_of_sorted
from tileweave_kernels.common.step import random_step
from tileweave_kernels.torch import TorchBackend
from tileweave_kernels.torch.moe import TorchMoe, TorchMoeProgram
from tileweave_plan.moe import MoeSpec, cpu_split
from tileweave_plan.moe.graph import WEIGHT_GRADS
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.memory import storage_freed
from tileweave_testing.moe_cases import assert_same_bits, grouped_case

case_of = partial(grouped_case, hidden=32, width=16, device=DEVICE)
CASES = {
    "idle_and_padded": case_of((5, 0, 19), 4, limit=1.0),
    "reversed_bf16": case_of((0, 18, 3), 2, reverse=True, dtype=torch.bfloat16),
    "transposed_pair": case_of((2, 3), layout="EIO", pair=True, dtype=torch.float16),
    "only_padding": case_of((0, 0), 3),
    "no_rows": case_of((0, 0)),
}
CASE = CASES["idle_and_padded"]
OTHERS = ["plug-in", *["torch-ascend910b"] * (DEVICE.type == "cpu")]


class OwnTable(TorchMoeProgram):
    """A plug-in's program may derive from ours and still keep a table of its own."""

    def bind(self, signature):
        def flipped(tensors):
            return {name: t.flip(0) if name == "routing" else t for name, t in tensors.items()}

        executable = super().bind(signature)
        return lambda tensors, link: flipped(executable(flipped(tensors), link))


class PlugInMoe(TorchMoe):
    def program(self, spec, device, launch):
        return OwnTable(spec, cpu_split(spec))


class PlugIn(TorchBackend):
    name, moe = "plug-in", PlugInMoe()


@pytest.fixture(params=BACKENDS + OTHERS)
def any_backend(request):
    load = backends.load_backend
    with patch.object(backends, "load_backend", lambda n: PlugIn() if n == "plug-in" else load(n)):
        yield request.param


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_bits_of_mega_moe_at_once_or_delayed(name, any_backend, nan_memory):
    case = CASES[name]
    expected = case.run(mega_moe, backend=any_backend)
    if sum(case.counts):
        case.check(expected)
    x, weights, dy = (
        t.masked_fill(case.ids < 0, torch.nan) for t in (case.x, case.weights, case.dy)
    )
    for delays in (False, True):
        results = replace(case, x=x, weights=weights, dy=dy, delays=delays).run(backend=any_backend)
        assert_same_bits(results, expected)
        assert not any(results[key][sum(case.counts) :].any() for key in ("y", "dx", "dweights"))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "counts", [(1,), (0, 1025, 0, 128, 7), pytest.param((*range(35),), marks=pytest.mark.full)]
)
def test_the_table_is_the_one_that_sorting_gives(backend, counts, reverse):
    spec = MoeSpec(2048, 8, 8, len(counts), 1)
    step = random_step(replace(spec, num_tokens=sum(counts) + 9), DEVICE)
    tensors = {name: step[name] for name in ("x", "weights", "w1", "w2")} | {"y": step["dy"]}
    counts = torch.tensor(counts, device=DEVICE)
    program = backends.select_backend(backend, DEVICE).moe.program(spec, counts.device, "auto")

    def table(ids, rows):
        return program.run("forward", tensors | {"ids": ids}, rows=rows)["routing"]

    expected = table(ids_of_sorted(counts, step["x"], reverse), "routed")
    assert torch.equal(table(counts, "reversed" if reverse else "sorted"), expected)


def test_counts_may_be_a_list_or_any_integer_tensor(backend):
    expected, host = CASE.run(backend=backend), torch.tensor(CASE.counts)
    strided = host.int().to(DEVICE).repeat_interleave(2)[::2]
    for counts in (CASE.counts, [*host.numpy()], host, strided):
        assert_same_bits(CASE.run(backend=backend, counts=counts), expected)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ((5, -1, 19), "holds the count -1, and there are 28 rows"),
        ((5, 5, 19), "sums to 29, and there are 28 rows"),
        ((2**32 + 5, 0, 19), "sums to 4294967320"),
        ((2**63 - 1, 2**63 - 1, 7), "sums to"),
    ],
)
def test_bad_counts_are_an_error(any_backend, counts, message):
    def step():
        CASE.start(backend=any_backend, counts=torch.tensor(counts, device=DEVICE))
        tileweave.check()

    with pytest.raises(ValueError, match=f"tokens_per_expert {message}"):
        step()
    CASE.check(CASE.run(backend=any_backend))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": CASE.x[None]}, r"rows has shape \(1, 28, 32\)"),
        ({"rows": CASE.x[:, :8]}, "H = 8, the last axis of rows"),
        ({"rows": CASE.x.half()}, "and rows has torch.float16"),
        ({"tokens_per_expert": [5, 19]}, r"tokens_per_expert has shape \(2,\).*\(3,\)"),
        ({"tokens_per_expert": [5.0, 0, 19]}, "a list of integers"),
        ({"tokens_per_expert": None}, "tokens_per_expert=None"),
        ({"tokens_per_expert": torch.ones(3)}, "tokens_per_expert has dtype torch.float32"),
        ({"tokens_per_expert": torch.ones(3, device="meta")}, "on device meta and rows on"),
        ({"row_weights": CASE.weights}, r"row_weights has shape \(28, 1\)"),
        ({"row_weights": None}, "row_weights is a NoneType"),
        ({"main_grads": ()}, "main_grads must be"),
        ({"delayed": True}, "delayed=True must be a tileweave.DelayedGrads"),
        ({"reverse": "no"}, "reverse='no'"),
        ({"layout": "IOE"}, "layout='IOE'"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    names = ("rows", "tokens_per_expert", "row_weights", "gate_up_weight", "down_weight")
    good = dict(zip(names, (CASE.x, CASE.counts, CASE.weights[:, 0], *CASE.experts), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        grouped_experts(**good | change)


@pytest.mark.parametrize("launch", ["megakernel", "staged"])
def test_the_two_parts_run_each_task_of_the_backward_once(backend, launch):
    def tasks(action):
        with tileweave.profile() as profile:
            action()
        return sorted((span.task.op, span.task.tile) for span in profile.spans)

    case = replace(CASE, delays=True)
    whole, first = (
        tasks(partial(each.start(backend=backend, launch=launch)[0].backward, CASE.dy))
        for each in (CASE, case)
    )
    second = tasks(case.delayed.backward_dw)
    assert {op for op, _ in second} == {*WEIGHT_GRADS}
    assert sorted(first + second) == whole


def test_a_dump_of_the_second_part_is_that_of_a_whole_backward(backend, tmp_path):
    for delays in (False, True):
        with tileweave.dump(tmp_path, ops=["w1_grad"], experts=[2]):
            replace(CASE, delays=delays).run(backend=backend)
    whole, later = (torch.load(path) for path in sorted(tmp_path.rglob("*.pt")))
    for part in ("reads", "writes"):
        torch.testing.assert_close(later[part], whole[part], rtol=0, atol=0)


def test_backward_dw_finishes_the_oldest_backward_into_main_grads(any_backend):
    case, expected = replace(CASE, delays=True), CASE.reference()
    main_grads = [torch.zeros_like(weight) for weight in case.experts]
    steps = [case.start(backend=any_backend, main_grads=main_grads) for _ in range(2)]
    for (y, _), scale in zip(steps, (1, 2), strict=True):
        y.backward(scale * case.dy)
    assert len(case.delayed) == 2
    assert not any(grad.any() for grad in main_grads)
    for total in (1, 3, 3):
        case.delayed.backward_dw()
        assert_matches(main_grads[0], total * expected["dw1"])
        assert_matches(main_grads[1], total * expected["dw2"])
    assert all(leaf.grad is None for _, leaves in steps for leaf in leaves[2:])


def test_a_weights_hook_fires_once_and_a_frozen_weight_gets_nothing():
    gate_up, down = CASE.experts[0], CASE.experts[1].clone().requires_grad_()
    delayed, seen = DelayedGrads(), []
    down.register_post_accumulate_grad_hook(seen.append)
    arguments = (CASE.x, CASE.counts, CASE.weights[:, 0], gate_up)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = grouped_experts(*arguments, down, swiglu_limit=CASE.limit, delayed=delayed)
    y.backward(CASE.dy.bfloat16())
    assert not seen
    delayed.backward_dw()
    assert len(seen) == 1
    assert_matches(down.grad, CASE.reference()["dw2"], torch.bfloat16)
    assert not grouped_experts(*arguments, down.detach(), delayed=delayed).requires_grad


def test_what_backward_dw_does_not_read_is_freed(backend):
    case, saved = replace(CASE, delays=True), []

    def note(tensor):
        saved.append((tensor.shape, weakref.ref(tensor)))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y, _ = case.start(backend=backend)
    y.backward(case.dy)
    z = [reference for shape, reference in saved if shape == (28, 2 * 16)][-1]
    assert z() is None
    assert len(case.delayed) == 1
    case.delayed.clear()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(torch.Tensor.zero_, "changed in place"), (lambda t: t.untyped_storage().resize_(0), "freed")],
)
def test_backward_dw_refuses_a_gradient_that_is_gone(spoil, message):
    case, dy = replace(CASE, delays=True), CASE.dy.clone()
    case.start()[0].backward(dy)
    spoil(dy)
    with pytest.raises(RuntimeError, match=message):
        case.delayed.backward_dw()
    case.delayed.clear()


def test_backward_dw_refuses_routing_weights_that_have_changed(backend):
    case = case_of((5, 3), biases=(True, True), delays=True)
    y, (_, weights, *_) = case.start(backend=backend)
    y.backward(case.dy)
    weights.detach().mul_(2)
    with pytest.raises(RuntimeError, match="row_weights was changed in place"):
        case.delayed.backward_dw()
    case.delayed.clear()


@pytest.mark.parametrize("freed", ["rows", "main_grads"])
def test_backward_dw_can_be_tried_again_once_a_storage_is_restored(any_backend, freed):
    case = replace(CASE, x=CASE.x.clone(), delays=True)
    main_grads = [torch.zeros_like(weight) for weight in case.experts]
    case.start(backend=any_backend, main_grads=main_grads)[0].backward(case.dy)
    with (
        storage_freed(case.x if freed == "rows" else main_grads[1]),
        pytest.raises(RuntimeError, match="restore it"),
    ):
        case.delayed.backward_dw()
    case.delayed.backward_dw()
    for grad, name in zip(main_grads, ("dw1", "dw2"), strict=True):
        assert_matches(grad, case.reference()[name])


def test_dropping_pending_work_is_an_error():
    down, delayed = CASE.experts[1].clone().requires_grad_(), DelayedGrads()
    arguments = (CASE.x, CASE.counts, CASE.weights[:, 0], CASE.experts[0], down)
    grouped_experts(*arguments, delayed=delayed).backward(CASE.dy)
    with pytest.warns(RuntimeWarning, match="gradients of 1 backwards"):
        del delayed
    with pytest.raises(RuntimeError, match="DelayedGrads was dropped"):
        grouped_experts(*arguments)
    grouped_experts(*arguments, swiglu_limit=CASE.limit, delayed=DelayedGrads()).backward(CASE.dy)
    assert_matches(down.grad, CASE.reference()["dw2"])


def test_a_second_derivative_is_refused():
    y, (rows, *_) = CASE.start()
    (grad,) = torch.autograd.grad(y, rows, CASE.dy, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice through grouped_experts"):
        grad.sum().backward()


@pytest.mark.full
def test_it_is_one_operator_for_any_counts():
    torch.compiler.reset()
    compiler = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    compiled = torch.compile(grouped_experts, fullgraph=True, dynamic=True, backend=compiler)

    def call(rows, _, weights, *experts, counts, **keywords):
        return compiled(rows, counts, weights[:, 0], *experts, **keywords)

    for case in (case_of((5, 0, 19), 4), case_of((2, 6, 1), 2)):
        with torch._dynamo.config.patch(error_on_recompile=len(case.x) < 28):
            case.check(case.run(call, counts=torch.tensor(case.counts)))
    inputs = (case.x, case.weights[:, 0], *case.experts)
    x, weights, *experts = (t.detach().requires_grad_() for t in inputs)
    options = flatten(
        checked_options("EOI", "swiglu", None, "auto", "auto", None, "reversed", ("w1", "w2"))
    )
    arguments = (x, torch.tensor(case.counts), weights, experts, [], True, *options)
    assert {*torch.library.opcheck(moe_forward, arguments).values()} == {"SUCCESS"}


def test_a_delayed_call_runs_between_compiled_graphs():
    torch.compiler.reset()
    case = replace(CASE, delays=True)
    case.check(case.run(torch.compile(case.call, backend="aot_eager")))


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda", "cpu"])
@pytest.mark.parametrize("delays", [False, True])
def test_a_step_reads_nothing_back_and_can_be_captured(where, delays):
    case = grouped_case((200, 0, 90), 30, 256, 128, dtype=torch.bfloat16, device=DEVICE)
    counts = torch.tensor(case.counts, device=where)
    step = partial(replace(case, delays=delays).run, counts=counts)
    case.check(step())
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    if where == "cuda":  # A replay follows counts on the device, and keeps those from the host.
        counts.copy_(torch.tensor([1, 300, 19]))
    graph.replay()
    assert_same_bits(captured, step())
