"""Several real ranks against one process, on the backends for CPUs."""

import copy
import os
import time
from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import tileweave
from tileweave_kernels.torch.moe import links, matmuls
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.ep_cases import TRANSPORTS, SplitCase, assert_as_on_one_process
from tileweave_testing.moe_cases import EVERYTHING, KINDS, assert_same_bits, moe_case
from tileweave_testing.ranks import run_ranks


def check_every_transport(case, backend="auto"):
    results = {name: case.run(transport=name, backend=backend) for name in TRANSPORTS}
    for transport, own in results.items():
        case.check(own)
        assert_as_on_one_process(results["push"], own, transport)
    assert_same_bits(results["collective"], case.run(transport="collective", backend=backend))
    return results["push"]


def match_one_process(rank, size, backend):
    check = partial(check_every_transport, backend=backend)
    unequal = [5, 0, 37, 1][:size]
    for keywords in (
        {"experts": size, "top_k": 3},
        {"experts": 5 * size, "layout": "EIO", "lowest_id": -1, "limit": 0.5},
        {"experts": 2 * size, "pair": True, "top_k": 1},
        {"experts": 2 * size, "dtype": torch.bfloat16},
        {"experts": 2 * size, "dtype": torch.float16, "lowest_id": -1},
        {"experts": 2 * size, "lowest_id": -1, **EVERYTHING},
        {"experts": size, **KINDS["ungated"]},
    ):
        case = SplitCase(unequal, **keywords)
        assert_same_bits(check(case), case.share_of(case.whole.run(backend=backend)))
    check(SplitCase(unequal, experts=2 * size, hidden=7, width=3))
    crowded = SplitCase([700] * size, [0] * 1400 * size, experts=size, dtype=torch.bfloat16)
    assert_same_bits(
        crowded.run(transport="push", backend=backend),
        crowded.share_of(crowded.whole.run(backend=backend)),
    )
    check(SplitCase([0] * size, experts=size))
    check(SplitCase([2] * size, [-1] * 4 * size, experts=size))
    check(SplitCase([3] * size, experts=150 * size, hidden=4, width=2))


@pytest.mark.parametrize(
    ("size", "backend"),
    [
        (3, "native"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [(2, "native"), (4, "native"), (3, "torch")]
        ),
    ],
)
def test_every_transport_gives_the_results_of_one_process(size, backend):
    run_ranks(size, match_one_process, size, backend)


def leave_a_rank_idle(rank):
    for num_tokens in ([8, 8], [8, 0]):
        results = check_every_transport(SplitCase(num_tokens, [[0, 1]] * sum(num_tokens)))
        assert rank == 0 or not (results["dw1"].any() or results["dw2"].any())
    case = SplitCase([8, 0], [[0, 1]] * 8, **EVERYTHING)
    frozen = ("dw1", "dw2") if rank == 0 else case.own.names[2:]
    case.own, case.whole = (replace(c, frozen=frozen) for c in (case.own, case.whole))
    check_every_transport(case)


def test_a_rank_whose_experts_nobody_picks_gets_zero_gradients():
    run_ranks(2, leave_a_rank_idle)


def accumulate_into_main_grads(rank):
    case = SplitCase([4, 9], dtype=torch.bfloat16)
    expected = case.share_of(case.whole.reference())
    for transport in TRANSPORTS:
        main_grads = [torch.zeros_like(w, dtype=torch.float32) for w in case.own.experts]
        started = [case.start(transport=transport, main_grads=main_grads) for _ in range(2)]
        for y, leaves in started:
            y.backward(case.own.dy)
            assert leaves[2].grad is None
        for name, grad in zip(("dw1", "dw2"), main_grads, strict=True):
            assert_matches(grad, 2 * expected[name], torch.bfloat16)


def test_microbatches_add_to_main_grads():
    run_ranks(2, accumulate_into_main_grads)


def interleave_calls(rank):
    first, second = SplitCase([3, 6], seed=1), SplitCase([70, 2], seed=2)
    for transport in TRANSPORTS:
        started = [case.start(transport=transport) for case in (first, second)]
        results = [case.own.finish(*s) for case, s in zip((first, second), started, strict=True)]
        assert_same_bits(results[0], first.run(transport=transport))
        assert_same_bits(results[1], second.run(transport=transport))


def test_two_forwards_may_wait_for_their_backwards_while_the_buffers_grow():
    run_ranks(2, interleave_calls)


def checkpoint_two_layers(rank):
    def gradients(transport, wrap):
        torch.manual_seed(0)
        options = {"ep_group": dist.group.WORLD, "transport": transport}
        layers = torch.nn.ModuleList(tileweave.MegaMoe(64, 32, 4, 2, **options) for _ in range(2))
        case = moe_case((5, 9)[rank], seed=rank)
        x = hidden = case.x.requires_grad_()

        def block(layer, hidden):
            tied_logits = hidden[:, :2].repeat(1, 2)
            weights, ids = tied_logits.softmax(1).topk(2)
            return hidden + layer(hidden, ids, weights)

        for layer in layers:
            hidden = wrap(block, layer, hidden)
        hidden.backward(case.dy)
        return dict(enumerate([x.grad, *(weight.grad for weight in layers.parameters())]))

    for transport in TRANSPORTS:
        plain = gradients(transport, lambda block, *arguments: block(*arguments))
        for reentrant in (True, False):
            recomputed = gradients(
                transport, lambda *a, r=reentrant: checkpoint(*a, use_reentrant=r)
            )
            assert_same_bits(plain, recomputed)


def test_checkpointing_changes_no_bit():
    run_ranks(2, checkpoint_two_layers)


def repeat_with_delays(rank):
    case = SplitCase([512, 512], experts=8, top_k=4, dtype=torch.bfloat16)
    first = [case.run(transport=transport) for transport in TRANSPORTS]
    for run in range(40):
        time.sleep(0.02 * (run % 4 == rank))
        y, leaves = case.start(transport=TRANSPORTS[run % 3])
        time.sleep(0.02 * (run % 5 == rank))
        assert_same_bits(first[run % 3], case.own.finish(y, leaves))


def test_a_delayed_rank_changes_no_bit():
    run_ranks(2, repeat_with_delays)


def use_the_module(rank):
    def build(**keywords):
        torch.manual_seed(0)
        return tileweave.MegaMoe(64, 32, 4, 2, **keywords)

    case = moe_case(6, seed=rank)
    arguments = [tensor.view(2, 3, -1) for tensor in (case.x, case.ids, case.weights)]
    whole, split = build(), copy.deepcopy(build(ep_group=dist.group.WORLD))
    with torch.inference_mode():
        assert_matches(split(*arguments), whole(*arguments))
    with torch.autocast("cpu", torch.bfloat16):
        y = split(*arguments)
        assert_matches(y, whole(*arguments), torch.bfloat16)
    y.sum().backward()
    assert split.down_weight.grad.dtype == torch.float32
    split.requires_grad_(False)
    x = arguments[0].requires_grad_()
    gradients = [torch.autograd.grad(layer(*arguments).sum(), x)[0] for layer in (split, whole)]
    assert_matches(*gradients)
    with pytest.raises(ValueError, match="num_experts=3 is not divisible by the 2 ranks"):
        tileweave.MegaMoe(64, 32, 3, 2, ep_group=dist.group.WORLD)


def test_the_copied_module_works_in_inference_under_autocast_and_frozen():
    run_ranks(2, use_the_module)


def hold_back_the_second_expert(rank, started):
    def dispatch_late(state, op, tile):
        while tile.row == 1 and not started.exists():
            time.sleep(0.01)
        links.send(state, op, tile)

    if rank == 0:
        matmuls.TASKS["up_proj"] = lambda *task: started.touch() or matmuls.up_proj(*task)
    else:
        links.TASKS["dispatch"] = dispatch_late
    case = SplitCase([2, 2], [0, 1, 2, 3] * 2)
    case.check(case.run(backend="torch", transport="push", timeout=60))


def test_an_expert_starts_before_the_next_experts_rows_are_sent(tmp_path):
    run_ranks(2, hold_back_the_second_expert, tmp_path / "started")


def compile_around_the_call(rank):
    del os.environ["TORCHDYNAMO_DISABLE"]
    import_module("torch._dynamo.config").disable = False
    graphs, mega_moe = [], tileweave.mega_moe

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def between_two_ops(x, *arguments, **keywords):
        return mega_moe(x * 2, *arguments, **keywords) / 2

    case = SplitCase([3, 6])
    compiled = case.run(function=between_two_ops)
    assert len(graphs) >= 2
    assert_same_bits(compiled, case.run(function=between_two_ops.__wrapped__))


def test_the_compiler_breaks_its_graph_around_the_call():
    run_ranks(2, compile_around_the_call)
