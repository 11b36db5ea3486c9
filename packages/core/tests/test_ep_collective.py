"""What the collective transport sends, how often, and what its host waits for."""

import logging
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tileweave
from tileweave.backends import _registered
from tileweave.moe import collective
from tileweave.transports import over_group
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import session_for
from tileweave_kernels.common.moe_program import MoeKernels, MoeProgram
from tileweave_kernels.torch import TorchBackend
from tileweave_plan.moe import CollectiveMoe, MoeSpec
from tileweave_testing.ep_cases import SplitCase, pretend_separate_hosts
from tileweave_testing.moe_cases import moe_case
from tileweave_testing.ranks import run_ranks

CPU = torch.device("cpu")


def send_each_token_once(rank):
    case = SplitCase([100, 60], hidden=512, width=8, experts=16, top_k=8, dtype=torch.bfloat16)
    case.check(case.run(transport="collective"))
    owners = case.whole.ids // 8
    away = torch.cat([owners[:100] == 1, owners[100:] == 0])
    sent = torch.tensor(session_for(case.group, CPU, 60).over_group.num_bytes_sent)
    dist.all_reduce(sent)
    # x, y, dy and dx; the ids, the routing weights and their gradients.
    assert sent == away.any(1).sum() * (4 * 512 * 2 + 3 * 8 * 4)
    assert sent < 0.4 * away.sum() * 4 * 512 * 2


def test_a_token_crosses_to_a_rank_once_each_way():
    run_ranks(2, send_each_token_once)


def overlap_one_expert(rank):
    case = SplitCase([40, 33], experts=2)
    with tileweave.profile() as profile:
        case.check(case.run(transport="collective"))
    order = [(s.task.op, s.task.tile.row) for s in profile.spans if s.queue == "transfers"]
    assert profile.expert_load == {rank: (case.whole.ids == rank).sum()}
    for one_pass in (order[:13], order[13:]):
        for chunk in range(3):
            assert one_pass.index(("dispatch", chunk + 1)) < one_pass.index(("experts", chunk))
            assert one_pass.index(("combine", chunk)) < one_pass.index(("experts", chunk + 1))


def test_one_expert_a_rank_computes_while_its_next_tokens_travel():
    run_ranks(2, overlap_one_expert)


def count_collectives(rank, gloo_connects):
    """The group passes for one with no gloo, on which a message would wait for the stream."""
    pretend_separate_hosts()
    dist.get_backend_config = lambda _: "cpu:nccl"
    warnings = []
    logging.getLogger("tileweave").addFilter(lambda record: warnings.append(record.getMessage()))
    if not gloo_connects:
        dist.is_gloo_available = lambda: False
    SplitCase([1, 1]).run()
    counts, so_far = [], dist.group.WORLD._get_sequence_number_for_group
    for num_experts in (2, 16, 256):
        case, start = SplitCase([64, 50], hidden=8, width=4, experts=num_experts), so_far()
        started, middle = case.start(), so_far()
        case.check(case.own.finish(*started))
        counts.append((middle - start, so_far() - middle))
    assert any("GLOO_SOCKET_IFNAME" in text for text in warnings) != gloo_connects
    with pytest.raises(ValueError, match="disagree on capacity"):
        case.run(capacity=1000 + rank)
    return counts


@pytest.mark.parametrize("gloo_connects", [True, False])
def test_collectives_do_not_grow_with_the_experts_and_messages_keep_off_the_device(gloo_connects):
    message = 0 if gloo_connects else 1
    expected = [(message + 1 + 3 * chunks, message + 3 * chunks) for chunks in (4, 4, 1)]
    assert run_ranks(2, count_collectives, gloo_connects) == [expected] * 2


def wait_longer_than_it_took_to_connect(rank):
    pretend_separate_hosts()
    dist.get_backend_config, over_group._CONNECT_SECONDS = lambda _: "cpu:nccl", 3
    case = SplitCase([1, 1])
    case.run()
    if rank:
        time.sleep(4)
    case.check(case.run())
    if rank == 0:
        with pytest.raises(tileweave.PeerError, match=r"for rank 1 .* limit of 1 s has passed"):
            case.run(timeout=1)


@pytest.mark.full
def test_messages_between_hosts_keep_the_calls_limit():
    run_ranks(2, wait_longer_than_it_took_to_connect)


class OnlyMeta(TorchDispatchMode):
    """A meta tensor cannot be read, and a copy from the host could wait for the stream too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), func
        return func(*args, **kwargs)


def test_the_host_reads_once_in_a_forward_and_never_in_a_backward(monkeypatch):
    case, reads = moe_case(64, experts=2), []
    spec = CollectiveMoe.of(MoeSpec(64, 64, 32, 2, 2, "float32"), 2)
    counts = [0, 1, *collective._find_rows(case.ids, spec)[1].flatten().tolist()]
    everyone = torch.tensor([counts] * 2).numpy()
    wire = SimpleNamespace(
        read_all=lambda *_: reads.append(1) or everyone,
        all_to_all=lambda *_: None,
        finish=lambda *_: None,
    )
    program = SimpleNamespace(spec=spec.shape)
    signature = SimpleNamespace(
        program=lambda _: program, run=lambda *_, **__: {}, backend=TorchBackend()
    )
    session = SimpleNamespace(rank=0, over_group=wire)
    monkeypatch.setattr(collective, "session_for", lambda *_: session)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    x, ids, weights, w1 = (t.to("meta") for t in (case.x, case.ids, case.weights, case.experts[0]))
    tensors = dict.fromkeys(("x", "y", "dy", "dx"), x) | {"ids": ids, "weights": weights}
    group = GroupOptions(SimpleNamespace(size=lambda: 2), "collective", None, None)
    exchange = collective.CollectiveExchange(signature, group, 1, 64)
    with OnlyMeta():
        kept = exchange("forward", tensors)
        assert (len(reads), exchange.spec.num_chunks) == (1, 2)
        exchange("backward", tensors | kept | {"dweights": weights, "dw1": w1}, accumulate=False)
    assert len(reads) == 1


def run_a_plug_in(rank):
    class Program(MoeProgram):
        def bind(self, signature):
            return TorchBackend().moe.program(self.spec, signature.device, "auto").bind(signature)

    class Kernels(MoeKernels):
        def program(self, spec, device, launch):
            return Program(spec)

    class Bare:
        """All that the interface asks of a backend."""

        name, moe, unavailable = "bare", Kernels(), lambda *_: None

    _registered()["bare"] = SimpleNamespace(load=lambda: Bare)
    for tokens in ([3, 0], [70, 20]):
        case = SplitCase(tokens, lowest_id=-1, top_k=3, dtype=torch.bfloat16, layout="EIO")
        case.check(case.run(backend="bare"))


def test_a_plug_in_needs_only_its_one_rank_program():
    run_ranks(2, run_a_plug_in)
