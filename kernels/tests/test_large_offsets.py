"""Offsets past 2³¹ elements, in Triton's interpreter. The `gpu` tests run such problems whole.

Only the programs for the last tokens run, so the rest of each buffer is never touched and takes no
memory.
"""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from tileweave_kernels.triton import launcher
from tileweave_kernels.triton.mhc import launch as mhc_launch
from tileweave_kernels.triton.moe import workers
from tileweave_kernels.triton.moe.task_table import BLOCK, EXPERT, ROW
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.mhc_cases import MhcCase, mhc_case
from tileweave_testing.moe_cases import moe_case

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter"),
]

LAST = 29


def only(choose):
    """A `through_triton` that runs the programs that `choose` lists."""
    launch, builder = launcher.through_triton, interpreter_builder

    def launch_some(kernel, grid, *arguments, **options):
        programs = choose(kernel, grid[0], arguments)

        def move_to(index, *_):
            builder.grid_dim, builder.grid_idx = (grid[0], 1, 1), (programs[index], 0, 0)

        with patch.object(builder, "set_grid_idx", move_to):
            launch(kernel, (len(programs),), *arguments, **options)

    return launch_some


def at_the_end(tensor, length):
    whole = tensor.new_empty((length, *tensor.shape[1:]))
    whole[-len(tensor) :] = tensor
    return whole


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "experts"),
    [(LAST, 4096, 2048, 257), (2**16 + LAST, 2**15, 16, 2), (2**16 + LAST, 16, 2**15, 2)],
    ids=["weights", "rows", "z"],
)
def test_moe(monkeypatch, tokens, hidden, width, experts):
    def last_expert(kernel, num_programs, arguments):
        if kernel is not workers.stage_kernel:
            return range(num_programs)
        (call, _, tasks), stage = arguments[:3], arguments[-1]
        if stage.op == "combine":
            chosen = tasks[:, ROW.value] >= (tokens - LAST) // stage.rows
            chosen &= tasks[:, ROW.value] * stage.rows < tokens
        elif stage.op in ("w1_grad", "w2_grad"):
            chosen = tasks[:, EXPERT.value] == experts - 1
        else:
            chosen = tasks[:, BLOCK.value] == call.routing[0] - 1
        return chosen.nonzero().flatten().tolist()

    monkeypatch.setattr(launcher, "through_triton", only(last_expert))
    tail = moe_case(LAST, hidden, width, 1, 1, dtype=torch.bfloat16)
    ids = torch.zeros(tokens, 1, dtype=torch.int64)
    ids[-LAST:] = experts - 1
    case = replace(
        tail,
        ids=ids,
        experts=tuple(at_the_end(weight, experts) for weight in tail.experts),
        **{name: at_the_end(getattr(tail, name), tokens) for name in ("x", "weights", "dy")},
    )
    results = case.run(backend="triton", launch="staged")
    for name, expected in tail.reference().items():
        assert_matches(results[name][-len(expected) :], expected, torch.bfloat16, name)


@pytest.mark.parametrize("shifted", [False, True], ids=["classic", "shifted"])
def test_mhc(monkeypatch, shifted):
    tokens, chosen = 2**17 + LAST, {}

    def choose_and_bind(plan, signature):
        bound = bind(plan, signature)
        for op, kernel in zip(plan.ops, bound.launches.kernels, strict=True):
            rows = [task.tile.row for task in plan.tasks if task.op == op.name]
            rows = rows[: bound.sizes(tokens)[kernel.num_programs.name]]
            first = (tokens - LAST) // (op.rows or tokens)
            programs = [index for index, row in enumerate(rows) if row >= first]
            chosen[kernel.function] = range(LAST) if op.name == "block_input" else programs
        return bound

    bind = mhc_launch.TritonMhcExecutable
    monkeypatch.setattr(mhc_launch, "TritonMhcExecutable", choose_and_bind)
    monkeypatch.setattr(launcher, "through_triton", only(lambda kernel, *_: chosen[kernel]))
    # The workspace, where the other tokens' shares of the parameters' gradients would be.
    monkeypatch.setattr(torch, "empty", torch.zeros)
    tail = mhc_case(LAST, 4096, shifted=shifted, dtype=torch.bfloat16, num_iters=2)
    per_token = [x if x is None else at_the_end(x, tokens) for x in tail.inputs[:5]]
    grads = tail.grads._make(at_the_end(grad, tokens) for grad in tail.grads)
    case = MhcCase(tail.inputs._make([*per_token, *tail.inputs[5:]]), grads, tail.maths)
    assert case.inputs.residual[:-LAST].numel() == 2**31
    results = case.run(backend="triton")
    tail.check({name: x[-LAST:] if len(x) == tokens else x for name, x in results.items()})
