"""Splits a one-process MoE problem over the ranks of a group."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from tileweave.transports.shared_memory import Address
from tileweave_kernels.common.moe_program import MoeProgram
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.moe_cases import assert_same_bits, moe_case

TRANSPORTS = ("collective", "push", "pull")
_PER_TOKEN = ("y", "dx", "dweights")


class SplitCase:
    """`whole` with its tokens dealt out in rank order, `num_tokens[r]` of them to rank r."""

    def __init__(self, num_tokens, ids=None, group=None, **keywords):
        self.group = group or dist.group.WORLD
        rank = self.group.rank()
        self.whole = moe_case(sum(num_tokens), **keywords)
        if ids is not None:
            self.whole = self.whole.with_ids(ids)
        num_local = len(self.whole.experts[0]) // self.group.size()
        self.tokens = slice(sum(num_tokens[:rank]), sum(num_tokens[: rank + 1]))
        self.experts = slice(rank * num_local, (rank + 1) * num_local)
        self.own = replace(
            self.whole,
            experts=tuple(weight[self.experts] for weight in self.whole.experts),
            **{
                name: getattr(self.whole, name)[self.tokens]
                for name in ("x", "ids", "weights", "dy")
            },
        )

    def start(self, **keywords):
        return self.own.start(ep_group=self.group, **keywords)

    def run(self, **keywords):
        return self.own.finish(*self.start(**keywords))

    def share_of(self, results):
        """This rank's part of one process's results."""
        return {
            name: tensor[self.tokens if name in _PER_TOKEN else self.experts]
            for name, tensor in results.items()
        }

    def check(self, results):
        for name, expected in self.share_of(self.whole.reference()).items():
            assert_matches(results[name], expected, self.whole.x.dtype, name, self.whole.fp8)


def assert_as_on_one_process(expected, results, transport):
    """Push and pull give the same bits. The collective transport rounds each rank's sum."""
    if transport != "collective":
        assert_same_bits(expected, results)
    for name, tensor in expected.items():
        limit = max(torch.finfo(expected["y"].dtype).eps, TOLERANCE[torch.float32])
        assert relative_error(results[name], tensor) <= limit, f"{name} differs"


def before_pass(direction, action):
    """In this rank, calls `action` when the ranks have agreed on a pass and its tasks are due."""
    run = MoeProgram.run

    def run_late(program, which, *arguments, **keywords):
        if which == direction:
            action()
        return run(program, which, *arguments, **keywords)

    MoeProgram.run = run_late


def skip_kernels(name):
    """In this rank, the interpreter no longer runs the kernels of that name."""
    from tileweave_kernels.triton import launcher

    start = launcher.through_triton
    launcher.through_triton = lambda kernel, *a, **k: (
        kernel.__name__ == name or start(kernel, *a, **k)
    )


def pretend_separate_hosts():
    """In this rank, makes the other ranks' memory look as it does from another machine."""
    Address.is_open = lambda _: False


def shared_mappings():
    """The sizes of this process's mappings of Tileweave's shared memory, in bytes."""
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:tile" in line
    ]
    bounds = [line.split()[0].split("-") for line in lines]
    return [int(end, 16) - int(start, 16) for start, end in bounds]
