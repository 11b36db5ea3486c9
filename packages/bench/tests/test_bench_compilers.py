"""A compiled peer is never timed as eager code, and a tuner's candidates compile side by side."""

import os
import subprocess
import sys
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.exc import FailOnRecompileLimitHit

from tileweave_bench.harness.comparison import Unavailable
from tileweave_bench.harness.compilers import parallel_tuning, peer_compilers
from tileweave_bench.mhc import peers as mhc_peers
from tileweave_bench.mhc import problems as mhc
from tileweave_bench.moe import peers as moe_peers
from tileweave_kernels.triton.offline import compile_only

CPU = torch.device("cpu")


def test_the_recompile_limit_is_an_error(monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)
    with peer_compilers(CPU), torch._dynamo.config.patch(recompile_limit=1):
        double(torch.ones(2))
        with pytest.raises(FailOnRecompileLimitHit):
            double(torch.ones(3))


def test_compiled_peers_are_refused_while_the_compiler_is_off(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    inputs = mhc.make_problem((2, 4, 8), False, torch.float32, CPU)
    for name in ("compiled", "megatron"):
        with pytest.raises(Unavailable, match="TORCHDYNAMO_DISABLE"):
            mhc_peers.PEERS[name](inputs)
    with pytest.raises(Unavailable, match="TORCHDYNAMO_DISABLE"):
        moe_peers.PEERS["compiled"][0]()


@triton.jit
def fill(out, value, size: tl.constexpr):
    tl.static_assert(size != 64)
    tl.store(out + tl.arange(0, size), value)


def tune():
    on_main_thread, times = [], iter([3.0, 1.0, 2.0])

    def do_bench(launch, quantiles):
        launch()
        return [next(times)]

    def note(**_):
        on_main_thread.append(threading.current_thread() is threading.main_thread())

    triton.knobs.compilation.listener = note
    configs = [triton.Config({"size": size}) for size in (16, 32, 64, 128)]
    tuner = triton.autotune(configs, key=[], do_bench=do_bench)(fill)
    with compile_only(90), parallel_tuning():
        tuner[(1,)](torch.empty(128), value=2.0)
    assert on_main_thread == [False] * 3
    assert tuner.best_config is configs[1]


@pytest.mark.full
def test_a_tuner_finds_its_candidates_compiled_and_skips_one_that_does_not_compile():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    tune()
