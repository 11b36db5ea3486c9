"""The native kernels: their tiles' edges, their threads, and the other ways to compile them."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import tileweave
from tileweave_kernels.native.moe import launch
from tileweave_testing.ep_cases import SplitCase, before_pass
from tileweave_testing.memory import empty_is_nan
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import EVERYTHING, assert_same_bits, moe_case
from tileweave_testing.ranks import run_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROWS = [0, 1, 4, 5, 47, 49, 241, 515]
"""For each expert: none, few, and around the matmul's steps in rows and in depth."""


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def awkward_moe(dtype, **keywords):
    ids = torch.arange(len(ROWS)).repeat_interleave(torch.tensor(ROWS))
    case = moe_case(len(ids) // 2, 291, 263, len(ROWS), dtype=dtype, **keywords)
    return case.with_ids(ids[torch.randperm(len(ids), generator=torch.manual_seed(0))])


def check_both_blocks(dtype):
    with empty_is_nan():
        for case in (
            awkward_moe(dtype),
            awkward_moe(dtype, layout="EIO", pair=True),
            mhc_case(150, 291, dtype=dtype),
            mhc_case(35, 130, 9, dtype=dtype, shifted=True),
        ):
            case.check(case.run(backend="native"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_that_end_inside_every_kind_of_tile(dtype):
    check_both_blocks(dtype)


@pytest.mark.parametrize(
    "make",
    [
        lambda: awkward_moe(torch.bfloat16),
        lambda: awkward_moe(torch.float32, **EVERYTHING),
        lambda: moe_case(1, 291, 263),
        lambda: mhc_case(300, 291, dtype=torch.bfloat16),
    ],
)
def test_the_thread_count_changes_no_bit(make):
    case = make()
    with threads(1):
        expected = case.run(backend="native")
    for count in (2, 3, 64):
        with threads(count):
            assert_same_bits(case.run(backend="native"), expected)


@pytest.mark.parametrize("count", [1, 3])
def test_no_more_workers_run_than_torch_has_threads(count):
    with threads(count), tileweave.profile() as profile:
        awkward_moe(torch.float32).run(backend="native")
    assert {span.worker for span in profile.spans} <= set(range(count))


def test_python_runs_for_no_task_and_no_expert():
    def calls(experts):
        case, seen = moe_case(64, experts=experts), []
        case.run(backend="native")
        sys.setprofile(lambda *event: seen.append(event[1]))
        try:
            case.run(backend="native")
        finally:
            sys.setprofile(None)
        return len(seen)

    assert calls(2) == calls(200)


def wait_with_many_threads(rank, transport):
    case = SplitCase([90, 70], hidden=300, experts=8, dtype=torch.bfloat16)
    expected = case.run(backend="native", transport=transport)
    torch.set_num_threads(8 * os.cpu_count())
    if rank:
        before_pass("forward", lambda: time.sleep(0.5))
    assert_same_bits(case.run(backend="native", transport=transport), expected)


@pytest.mark.parametrize("transport", ["push", "pull"])
def test_a_pass_that_a_slow_peer_interrupts_goes_on_where_it_stopped(transport):
    run_ranks(2, wait_with_many_threads, transport)


def in_a_process(code, **environment):
    command = [sys.executable, "-c", f"from test_native import *\n{code}"]
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": paths} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


@pytest.mark.full
def test_without_vector_instructions():
    code = "[*map(check_both_blocks, DTYPES)]"
    in_a_process(code, ATEN_CPU_CAPABILITY="default", ONEDNN_MAX_CPU_ISA="SSE41")


@pytest.mark.full
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
@pytest.mark.parametrize(
    ("vectors", "isa"),
    [("avx2", "AVX2"), ("avx2", "ALL"), ("avx512", "AVX512_CORE"), ("avx512", "AVX512_CORE_BF16")],
)
def test_with_older_instructions(vectors, isa):
    code = "[*map(check_both_blocks, DTYPES)]"
    in_a_process(code, ATEN_CPU_CAPABILITY=vectors, ONEDNN_MAX_CPU_ISA=isa)


@pytest.mark.full
def test_built_for_a_processor_without_bf16_instructions():
    code = "launch.has_bf16_products = lambda: False\ncheck_both_blocks(torch.bfloat16)"
    in_a_process(code, CXXFLAGS="-U__AMX_BF16__ -U__AVX512BF16__")


@pytest.mark.full
@pytest.mark.parametrize("amx", [0, 1])
def test_bf16_pairs_against_a_stand_in_for_the_micro_kernel(amx):
    stand_in = Path(__file__).with_name("paired_brgemm.h")
    code = """
launch.has_bf16_products = lambda: True
check_both_blocks(torch.bfloat16)
assert launch._pairs_work()
"""
    not_ours = "-U__AMX_BF16__ -U__AVX512BF16__"
    in_a_process(code, CXXFLAGS=f"-include {stand_in} -DHAS_AMX={amx} {not_ours} -Wl,-Bsymbolic")


@pytest.mark.skipif(launch.has_bf16_products(), reason="this processor has the instructions")
def test_bf16_products_that_do_not_work_are_not_used(monkeypatch, caplog):
    monkeypatch.setattr(launch, "has_bf16_products", lambda: True)
    monkeypatch.setattr(launch, "_pairs_work", launch._pairs_work.__wrapped__)
    launch._program.cache_clear()
    case = moe_case(dtype=torch.bfloat16)
    case.check(case.run(backend="native"))
    assert launch._pairs_work() or "multiplies BF16 as FP32" in caplog.text
