"""The GPU peers' wrappers pass the benchmarks' own checks. Without a GPU, Triton interprets."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime import Autotuner

from tileweave_bench.harness.comparison import PEER_SLACK, Unavailable
from tileweave_bench.mhc import peers as mhc_peers
from tileweave_bench.mhc import problems as mhc
from tileweave_bench.mhc.problems import MhcCheck
from tileweave_bench.moe.peers import PEERS, TransformerEngineFp8, step_of
from tileweave_bench.moe.problems import (
    ROUTINGS,
    MoeShape,
    expected_results,
    largest_error,
    make_problem,
)
from tileweave_kernels.reference.accuracy import TOLERANCE
from tileweave_testing.accuracy import DEVICE

SHAPE = MoeShape("tiny", 21, 48, 32, 4, 2)
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
"""The interpreter's BF16 products are wrong."""


@pytest.fixture(autouse=True)
def first_candidate_wins(monkeypatch):
    monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1])
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [1.0])


@pytest.mark.parametrize("routing", [pytest.param("even", marks=pytest.mark.full), "skewed"])
def test_ligers_moe(routing):
    problem = make_problem(SHAPE, routing, DTYPE, DEVICE)
    results = step_of(PEERS["liger"][0](), problem)()
    assert largest_error(results, expected_results(problem)) < PEER_SLACK * TOLERANCE[DTYPE]


def test_liger_is_refused_without_its_autotuning(monkeypatch):
    from liger_kernel.ops import fused_moe_kernels

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            monkeypatch.setattr(kernel, "configs", kernel.configs[:1])
    with pytest.raises(Unavailable, match="LIGER_FUSED_MOE_AUTOTUNE"):
        PEERS["liger"][0]()


@pytest.mark.parametrize("shifted", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("peer", ["liger", pytest.param("megatron-fused", marks=pytest.mark.full)])
def test_a_fused_boundary(peer, shifted, monkeypatch):
    monkeypatch.setattr(mhc_peers, "require_cuda", lambda *_: None)
    if DEVICE.type == "cpu":  # The interpreter has no libdevice.
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    inputs = mhc.make_problem((5, 4, 48), shifted, DTYPE, DEVICE)
    with torch.compiler.set_stance("force_eager"):
        error = MhcCheck(inputs).error(mhc_peers.PEERS[peer](inputs))
    assert error < PEER_SLACK * TOLERANCE[DTYPE]


@pytest.mark.gpu
@pytest.mark.parametrize("shifted", [False, True])
def test_transformer_engines_boundary(shifted):
    pytest.importorskip("transformer_engine.pytorch.triton.mhc")
    inputs = mhc.make_problem((64, 4, 128), shifted, DTYPE, DEVICE)
    error = MhcCheck(inputs).error(mhc_peers.transformer_engine(inputs))
    assert error < PEER_SLACK * TOLERANCE[DTYPE]


class GroupedLinear(torch.nn.Module):
    def __init__(self, num_gemms, in_features, out_features, *, bias, params_dtype):
        super().__init__()
        for number in range(num_gemms):
            matrix = torch.zeros(out_features, in_features, dtype=params_dtype)
            self.register_parameter(f"weight{number}", torch.nn.Parameter(matrix))

    def forward(self, rows, splits):
        return torch.cat([*map(F.linear, rows.split(splits), self.parameters())])


def permute(x, ids, num_out_tokens, *, map_type):
    order = ids.flatten().argsort()
    return x[order // ids.shape[1]], order.argsort()


def unpermute(rows, row_map, weights, *, map_type):
    return (rows[row_map].unflatten(0, weights.shape) * weights[..., None]).sum(1)


def swiglu(z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def test_transformer_engine_gets_each_problems_weights_without_a_copy(monkeypatch):
    """Against a stand-in with its interface, since the real package needs a GPU to import."""
    ops = SimpleNamespace(SwiGLU=lambda: swiglu, Sequential=lambda op: op)
    engine = SimpleNamespace(
        GroupedLinear=GroupedLinear, moe_permute=permute, moe_unpermute=unpermute, ops=ops
    )
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", engine)
    moe = PEERS["transformer_engine"][0]()
    for seed, routing in enumerate(ROUTINGS):
        problem = make_problem(SHAPE, routing, torch.float32, torch.device("cpu"), seed)
        results = step_of(moe, problem)()
        assert len(results) == 3 + 2 * SHAPE.num_experts
        assert largest_error(results, expected_results(problem)) < 1e-5
        assert moe.matrices(problem.down_weight)[1].data_ptr() == problem.down_weight[1].data_ptr()
    del problem
    assert not moe._layers


def test_transformer_engine_multiplies_padded_rows_under_its_blockwise_recipe(monkeypatch):
    """The stand-in insists, as the real layers do in FP8, on multiples of 16 rows."""
    active = []

    @contextmanager
    def fp8_autocast(*, enabled, fp8_recipe):
        active.append(enabled and fp8_recipe)
        yield
        active.pop()

    class Fp8Linear(GroupedLinear):
        def forward(self, rows, splits):
            assert active == [("blockwise", "E4M3")]
            assert not any(count % 16 for count in splits)
            return super().forward(rows, splits)

    def pad(rows, splits):
        parts = [F.pad(part, (0, 0, 0, -len(part) % 16)) for part in rows.split(splits)]
        return torch.cat(parts), [*map(len, parts)]

    def unpad(rows, splits):
        parts = rows.split([count + -count % 16 for count in splits])
        return torch.cat([part[:count] for part, count in zip(parts, splits, strict=True)])

    engine = SimpleNamespace(
        GroupedLinear=Fp8Linear,
        Fp8Padding=lambda num_gemms: pad,
        Fp8Unpadding=lambda num_gemms: unpad,
        fp8_autocast=fp8_autocast,
        moe_permute=permute,
        moe_unpermute=unpermute,
        ops=SimpleNamespace(SwiGLU=lambda: swiglu, Sequential=lambda op: op),
    )
    recipes = SimpleNamespace(
        Float8BlockScaling=lambda *, fp8_format: ("blockwise", fp8_format),
        Format=SimpleNamespace(E4M3="E4M3"),
    )
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", engine)
    monkeypatch.setitem(sys.modules, "transformer_engine.common.recipe", recipes)
    problem = make_problem(SHAPE, "skewed", torch.float32, torch.device("cpu"))
    results = step_of(TransformerEngineFp8(), problem)()
    assert largest_error(results, expected_results(problem)) < 1e-5
