"""The npu backend's logic, on the CPU, against a stand-in for torch_npu."""

import sys
from unittest.mock import patch

import pytest
import torch

from tileweave.backends import select_backend
from tileweave_kernels.npu import NpuBackend
from tileweave_testing import npu_double
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.ep_cases import SplitCase
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import EVERYTHING, KINDS, moe_case
from tileweave_testing.npu_double import calls, npu_on_cpu
from tileweave_testing.ranks import run_ranks


@pytest.mark.parametrize(
    ("keywords", "grouped"),
    [
        ({"lowest_id": -1, "top_k": 5}, 7),
        ({"layout": "EIO", "limit": 0.5}, 7),
        ({"pair": True, "dtype": torch.bfloat16}, 9),
        ({"dtype": torch.float16, "tokens": 2, "experts": 9}, 7),
        ({"tokens": 1, "top_k": 1}, 5),
        (EVERYTHING, 7),
        (KINDS["ungated"] | {"tokens": 2, "experts": 9}, 7),
        ({"tokens": 0}, 0),
        ({"experts": 1}, 0),
        ({"tokens": 900, "experts": 1026, "hidden": 2, "width": 1, "top_k": 4}, 14),
        ({"tokens": 3, "experts": 2, "hidden": 65536, "width": 1}, 0),
    ],
    ids=str,
)
def test_moe_on_one_rank(keywords, grouped):
    case = moe_case(**keywords)
    with npu_on_cpu() as plans:
        case.check(case.run(backend="npu"))
    assert calls["npu_grouped_matmul"] == grouped
    assert {plan.queues[0].num_workers for plan in plans} == {npu_double.CUBE_CORES}


def test_weight_gradients_add_to_main_grads_with_or_without_the_grouped_call(monkeypatch):
    case = moe_case(pair=True, layout="EIO").with_ids([0, 3] * 8)
    expected = list(case.reference().values())[3:]
    for device, grouped in (("Ascend910_9392", 9), ("Ascend310P3", 7)):
        monkeypatch.setattr(npu_double, "DEVICE_NAME", device)
        main_grads = [torch.ones_like(weight) for weight in case.experts]
        with npu_on_cpu():
            case.start(backend="npu", main_grads=main_grads)[0].backward(case.dy)
        assert calls["npu_grouped_matmul"] == grouped
        for grad, added in zip(main_grads, expected, strict=True):
            assert_matches(grad, added + 1)


def across_ranks(rank, size):
    tokens = [21, 0, 6][:size]
    for case in (
        SplitCase(tokens, experts=7 * size, top_k=4, lowest_id=-1, limit=0.7),
        SplitCase(tokens[::-1], experts=2 * size, pair=True, layout="EIO"),
        SplitCase(tokens, experts=5 * size, **EVERYTHING),
        SplitCase(tokens, experts=size, **KINDS["ungated"]),
        SplitCase(tokens, experts=32 * size, dtype=torch.bfloat16),
        SplitCase([4] * size, [[0, 1]] * 4 * size, experts=8 * size),
    ):
        with npu_on_cpu():
            case.check(case.run(backend="npu"))
        streams = {key for key in npu_double.calls if isinstance(key, tuple)}
        moving = {name for name, stream in streams if stream == "communication"}
        assert ("c10d.alltoall_base_.default", "compute") not in streams
        assert "c10d.alltoall_base_.default" in moving
        assert calls["c10d.alltoall_base_.default", "communication"] <= 16, "4 waves, each way"
        assert not any("mm" in name or "npu" in name for name in moving)
    with npu_on_cpu(), pytest.raises(ValueError, match="transport='push' cannot run"):
        case.run(backend="npu", transport="push")


@pytest.mark.parametrize("size", [2, 3])
def test_moe_across_ranks_with_communication_on_its_own_stream(size):
    run_ranks(size, across_ranks, size)


@pytest.mark.parametrize("dropped", ["wait_event", "wait_stream"])
def test_the_stand_in_notices_a_missing_wait(dropped):
    with (
        npu_on_cpu(),
        patch.object(npu_double.Stream, dropped, lambda *_: None),
        pytest.raises(AssertionError, match="races with"),
    ):
        moe_case().run(backend="npu")


def test_the_stand_ins_streams_compare_as_torch_npus():
    current = npu_double.TORCH_NPU.npu.current_stream
    first, nothing = current(), None
    assert (first is current(), first == current(), first != current()) == (False, True, False)
    assert (first == nothing, first != nothing, first != npu_double.Stream()) == (
        False,
        False,
        True,
    )


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mhc(shifted, dtype):
    case = mhc_case(37, shifted=shifted, dtype=dtype)
    wide_weight = case.with_inputs(norm_weight=case.inputs.norm_weight.float())
    with npu_on_cpu():
        case.check(case.run(backend="npu"))
        wide_weight.check(wide_weight.run(backend="npu", token_tile=16))
    assert calls["npu_rms_norm"] == 1 + 3


def test_it_says_why_it_cannot_run(monkeypatch):
    with pytest.raises(ValueError, match="backend='npu' cannot run: it needs tensors on an Ascend"):
        select_backend("npu", torch.device("cpu"))
    monkeypatch.setattr(NpuBackend, "device_type", "cpu")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert "torch_npu does not import" in NpuBackend().unavailable(torch.device("cpu"))
