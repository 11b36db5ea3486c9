"""The profiler and the debug dump, on one rank and on several."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tileweave
from tileweave_kernels.common import observe
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.ep_cases import SplitCase
from tileweave_testing.moe_cases import assert_same_bits, moe_case
from tileweave_testing.ranks import run_ranks

MATMULS = {"up_proj", "down_proj", "act_grad", "gate_grad", "w1_grad", "w2_grad"}
SIZES = {"hidden": 16, "width": 32}


def load_of(case):
    return dict(enumerate(case.ids.flatten().bincount(minlength=len(case.experts[0])).tolist()))


def check_trace(path, case, num_ranks):
    trace = json.loads(path.read_text())
    tasks = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert all(
        task["ts"] >= 0 and task["dur"] >= 0 and task["args"]["wait_us"] >= 0 for task in tasks
    )
    for op in MATMULS:
        where = {(task["pid"], task["args"]["expert"]) for task in tasks if task["name"] == op}
        assert where >= {(expert * num_ranks // 4, expert) for expert in range(4)}
    assert {int(key): rows for key, rows in trace["otherData"]["expert_load"].items()} == load_of(
        case
    )
    return tasks


def check_dump(folder, case, expert, results):
    """Follows one expert through both passes, against plain PyTorch."""

    def load(op):
        (path,) = folder.glob(f"*/*/{op}-expert{expert}.pt")
        return torch.load(path)

    x, w1, w2 = (t.cpu() for t in (case.x, case.experts[0][expert], case.experts[1][expert]))
    x_rows = x[(case.ids.cpu() == expert).nonzero()[:, 0]]
    up_proj = load("up_proj")
    assert torch.equal(up_proj["reads"].get("x_rows", up_proj["reads"].get("x")), x_rows)
    assert_matches(up_proj["writes"]["z"], x_rows @ w1.T)
    gate, up = (x_rows @ w1.T).chunk(2, 1)
    assert_matches(load("down_proj")["writes"]["y_rows"], (F.silu(gate) * up) @ w2.T)
    gate_grad = load("gate_grad")
    assert_matches(gate_grad["writes"]["dx_rows"], gate_grad["reads"]["dz"] @ w1)
    assert_matches(load("w1_grad")["writes"]["dw1"], results["dw1"][expert].cpu())


@pytest.mark.parametrize(
    "options",
    [
        *({"backend": name} for name in BACKENDS if name != "triton"),
        {"backend": "triton", "launch": "megakernel"},
        pytest.param({"backend": "triton", "launch": "staged"}, marks=pytest.mark.full),
    ],
)
def test_one_rank_is_timed_and_dumped_without_changing_a_bit(options, tmp_path):
    case = moe_case(12, device=DEVICE, **SIZES)
    with tileweave.profile(tmp_path / "trace.json") as profile, tileweave.dump(tmp_path):
        results = case.run(**options)
    assert not observe.observers
    assert_same_bits(results, case.run(**options))
    assert len(check_trace(tmp_path / "trace.json", case, 1)) == len(profile.spans)
    assert profile.expert_load == load_of(case)
    check_dump(tmp_path, case, 2, results)
    combine = torch.load(tmp_path / "rank0/0000-forward/combine.pt")
    assert torch.equal(combine["writes"]["y"], results["y"].cpu())


def watch_two_ranks(rank, folder, options):
    case = SplitCase([7, 5], **SIZES)
    with (
        tileweave.profile(folder / "trace.json", dist.group.WORLD) as profile,
        tileweave.dump(folder, experts=[1, 3], ranks=[1]),
    ):
        case.check(case.run(**options))
    assert profile.expert_load == load_of(case.whole)


@pytest.mark.parametrize(
    ("backend", "transport"),
    [
        ("torch", "push"),
        ("native", "pull"),
        ("native", "collective"),
        pytest.param("triton", "pull", marks=pytest.mark.full),
    ],
)
def test_ranks_share_one_trace_and_dump_what_was_chosen(backend, transport, tmp_path):
    if backend == "triton" and DEVICE.type == "cuda":
        pytest.skip("these ranks use CPU tensors, which need Triton's interpreter")
    run_ranks(2, watch_two_ranks, tmp_path, {"backend": backend, "transport": transport})
    case = moe_case(12, **SIZES)
    tasks = check_trace(tmp_path / "trace.json", case, 2)
    assert Counter(task["name"] for task in tasks).keys() >= {"dispatch", "combine", "reduce"}
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.glob("*/*/*")} == {"rank1"}
    assert all(path.name.endswith("-expert3.pt") for path in tmp_path.glob("*/*/*"))
    check_dump(tmp_path, case, 3, case.reference())


def test_a_second_dump_keeps_the_first_and_the_format_stands(tmp_path):
    case = moe_case(3, 4, 2, 2)
    for _ in range(2):
        with tileweave.dump(tmp_path, ops=["up_proj"], experts=[1]):
            case.start(backend="torch")
    first, second = sorted(tmp_path.glob("*/*/*"))
    assert second == tmp_path / "rank0/0001-forward/up_proj-expert1.pt"
    written, stored = torch.load(first), torch.load(Path(__file__).parent / "formats/dump_v1.pt")
    assert written.pop("op") == stored.pop("op")
    torch.testing.assert_close(written, stored)


def test_a_block_that_raises_still_leaves_its_trace(tmp_path):
    def fail():
        with tileweave.profile(tmp_path / "new/trace.json"):
            moe_case().run()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert not observe.observers
    check_trace(tmp_path / "new/trace.json", moe_case(), 1)


def test_bad_arguments_are_refused_before_the_block_runs(tmp_path):
    for block, error, message in (
        (tileweave.dump(tmp_path, ops=["swiglu"]), ValueError, r"unknown \['swiglu'\]"),
        (tileweave.dump(tmp_path, ops="up_proj"), TypeError, "must be a list of str"),
        (tileweave.dump(tmp_path, experts=3), TypeError, "experts=3 must be a list of int"),
        (tileweave.profile(tmp_path), ValueError, "is a folder"),
        (tileweave.profile(group="world"), TypeError, "must be a process group"),
    ):
        with pytest.raises(error, match=message), block:
            pytest.fail("the block ran")
