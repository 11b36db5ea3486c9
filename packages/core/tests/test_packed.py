"""Quantised experts give the results of the expanded ones, and are never expanded whole."""

import copy
import io
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tileweave import MegaMoe, Packed, mega_moe
from tileweave_testing.accuracy import DEVICE, assert_matches
from tileweave_testing.moe_cases import EVERYTHING, KINDS, assert_same_bits, grouped_case, moe_case
from tileweave_testing.packed_cases import FORMATS, by_definition, packed_case, random_packed
from tileweave_testing.ranks import run_ranks

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def device_of(backend):
    return DEVICE if backend == "triton" else "cpu"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", FORMATS)
def test_dequantize_follows_the_definition(kind, dtype):
    packed = random_packed((2, 6, 70), kind, dtype)
    assert (packed.shape, packed.dtype) == ((2, 6, 70), dtype)
    values, slack = packed.dequantize(), 1e-6 * (kind == "nf4" and dtype == torch.float32)
    torch.testing.assert_close(values, by_definition(packed), rtol=slack, atol=0)
    assert torch.equal(packed.mT.dequantize(), values.mT)
    assert torch.equal(packed[1:][0], values[1])


def test_flat_nf4_scales_may_run_on_into_the_next_row():
    codes, scales = torch.full((3, 5, 12), 255, dtype=torch.uint8), torch.rand(6)
    values = Packed(codes, scales, "nf4", dtype=torch.float32).dequantize()
    assert torch.equal(values.flatten(), scales.repeat_interleave(64)[:360])


def as_the_kernels_read(down, backend, layout):
    """Each token turns on one unit, so that its result is one column of W2."""
    hidden, width = down.shape[1:] if layout == "EOI" else down.mT.shape[1:]
    eye = torch.eye(width, hidden, dtype=down.dtype, device=down.device)
    ids = torch.zeros(width, 1, dtype=torch.int64, device=down.device)
    first = eye[None] if layout == "EOI" else eye.T[None]
    y = mega_moe(
        eye, ids, 1.0 - ids, first, down, activation="relu", layout=layout, backend=backend
    )
    return y.T[None] if layout == "EOI" else y[None]


@pytest.mark.parametrize("layout", ["EOI", "EIO"])
@pytest.mark.parametrize("kind", FORMATS)
def test_the_kernels_decode_bit_for_bit(backend, kind, layout):
    for dtype in DTYPES:
        down = random_packed((1, 70, 70), kind, dtype).to(device_of(backend))
        assert torch.equal(as_the_kernels_read(down, backend, layout), down.dequantize())


def test_extreme_scales_and_codes(backend):
    scales = torch.tensor([0, 1, 254, 127] * 8, dtype=torch.uint8).view(1, 32, 1)
    down = Packed(torch.full((1, 32, 16), 0x21, dtype=torch.uint8), scales, "mxfp4")
    down = down.to(device_of(backend), torch.float32)
    assert down[0][0, 1] == 2.0**-127
    assert torch.equal(as_the_kernels_read(down, backend, "EOI"), down.dequantize())
    down.scales[0, 5] = 255
    assert as_the_kernels_read(down, backend, "EOI")[0].isnan().any(1).nonzero().tolist() == [[5]]
    codes = torch.ones(1, 32, 32).index_fill(1, torch.tensor([3]), -torch.nan)
    down = Packed(codes.to(torch.float8_e4m3fn), torch.ones(1, 1, 1), "fp8").to(down.device)
    assert as_the_kernels_read(down, backend, "EOI")[0].isnan().any(1).nonzero().tolist() == [[3]]


CASES = {
    "mxfp4, as gpt-oss": ("mxfp4", {**EVERYTHING, "dtype": torch.bfloat16}, {"turned": True}),
    "nf4 along the outputs": ("nf4", {**KINDS["lora"], "layout": "EIO"}, {}),
    "int4, a pair": ("int4", {"pair": True, "dtype": torch.float16}, {}),
    "fp8, halves that share a block": ("fp8", {"width": 40}, {}),
    "odd blocks, no gate": ("odd blocks", KINDS["ungated"], {}),
    "only the first": ("nf4", {}, {"which": [0]}),
    "only the second": ("mxfp4", {}, {"which": [1]}),
}


@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_the_expanded_experts(backend, name):
    kind, keywords, how = CASES[name]
    for tokens in (1, 21) if backend != "triton" else (9,):
        case = moe_case(tokens, 96, experts=2, device=device_of(backend), **keywords)
        case = packed_case(case, kind, **how)
        case.check(case.run(backend=backend))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["EOI", "EIO"])
@pytest.mark.parametrize("kind", FORMATS)
def test_native_gives_the_expanded_experts_bits_over_many_tiles(kind, layout, dtype):
    case = packed_case(moe_case(40, 552, 288, 2, dtype=dtype, layout=layout, ranks=(4, 4)), kind)
    assert_same_bits(case.run(backend="native"), case.expanded().run(backend="native"))


def test_grouped_experts_take_them(backend):
    case = grouped_case((5, 0, 9), 2, delays=True, ranks=(2, 2), device=device_of(backend))
    case = packed_case(case, "nf4")
    case.check(case.run(backend=backend))


def across_ranks(rank, backend, transport):
    case = packed_case(moe_case(9, ranks=(2, 2)), "mxfp4")
    own = replace(case, experts=tuple(stack[2 * rank : 2 * rank + 2] for stack in case.experts))
    results = own.run(ep_group=dist.group.WORLD, transport=transport, backend=backend)
    for name, expected in case.reference().items():
        expected = 2 * expected[2 * rank : 2 * rank + 2] if name[:2] in ("da", "db") else expected
        assert_matches(results[name], expected, torch.float32, name)


def on_every_transport(rank, backend):
    for transport in ("push", "pull", "collective"):
        across_ranks(rank, backend, transport)


@pytest.mark.full
def test_every_transport_takes_them():
    run_ranks(2, on_every_transport, "native")


def test_main_grads_autocast_checkpoints_and_the_compiler():
    case = packed_case(moe_case(40, ranks=(2, 0)), "nf4")
    expected = case.run()
    compiled = torch.compile(mega_moe, fullgraph=True, backend="aot_eager")
    assert_same_bits(case.run(compiled), expected)
    assert_same_bits(
        case.run(lambda *a, **k: checkpoint(mega_moe, *a, use_reentrant=False, **k)), expected
    )
    main_grads = [None, None, *map(torch.zeros_like, case.experts[2:])]
    case.start(main_grads=main_grads)[0].backward(case.dy)
    assert torch.equal(main_grads[2], expected["da1"])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(case.run()["y"], case.expanded().run()["y"])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_nothing_of_the_expanded_size_is_allocated(backend):
    case = packed_case(moe_case(2, 128, 128, 16, ranks=(1, 1)), "mxfp4")
    with torch.profiler.profile(profile_memory=True) as profile:
        case.run(backend=backend)
    largest = max(
        event.cpu_memory_usage for event in profile.events() if event.name.startswith("aten")
    )
    assert 0 < largest < case.experts[1].nbytes / 2


def module_of(case):
    module = MegaMoe(64, 32, 4, 2, device="meta")
    module.requires_grad_(False)
    module.load_state_dict(dict(zip(module.state_dict(), case.experts, strict=True)), assign=True)
    return module


def test_a_module_holds_casts_copies_and_saves_them():
    case = packed_case(moe_case(), "int4")
    module, expected = module_of(case), case.run()["y"]
    torch.save(module.state_dict(), file := io.BytesIO())
    other = module_of(packed_case(moe_case(), "int4", seed=5))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for same in (module, other, copy.deepcopy(module).bfloat16().float()):
        assert isinstance(same.down_weight, Packed)
        assert torch.equal(same(case.x, case.ids, case.weights), expected)
    assert module.to("meta").down_weight.codes.is_meta


def test_version_1_of_the_pickle_loads():
    packed = torch.load(Path(__file__).parent / "data/packed-v1.pt", weights_only=True)
    assert packed.dequantize()[0, :, 0].tolist() == [1.0, 2.0] * 16


CODES, SCALES = torch.zeros(4, 64, 16, dtype=torch.uint8), torch.ones(4, 64, 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "q4_k"}, ValueError, "format='q4_k' is unknown"),
        ({"format": "fp8"}, TypeError, "codes has dtype torch.uint8"),
        ({"codes": CODES[0]}, ValueError, r"codes has shape \(64, 16\)"),
        ({"codes": None}, TypeError, "codes is a NoneType"),
        ({"scales": SCALES[:, :32]}, ValueError, r"it must be \(4, 64, 1\)"),
        ({"scales": SCALES.double()}, TypeError, "have dtype torch.float64"),
        ({"scales": SCALES.to("meta")}, ValueError, "beside its scales, on meta"),
        ({"scales": SCALES.clone().requires_grad_()}, ValueError, "scales requires grad"),
        ({"block": 32}, TypeError, "block=32 must be a pair"),
        ({"block": (1, 0)}, ValueError, r"block\[1\]=0"),
        ({"dtype": torch.int8}, TypeError, "cannot have dtype=torch.int8"),
    ],
)
def test_a_bad_description(change, error, message):
    with pytest.raises(error, match=message):
        Packed(**{"codes": CODES, "scales": SCALES, "format": "mxfp4"} | change)


def test_a_bad_call():
    case = packed_case(moe_case(), "mxfp4")
    (first, down), dense = case.experts, case.expanded().experts[0]

    def refused(error, message, first=first, down=down, **keywords):
        with pytest.raises(error, match=message):
            mega_moe(case.x, case.ids, case.weights, first, down, **keywords)

    case.run()
    refused(ValueError, "down_weight is a Packed that requires grad", down=torch.nn.Parameter(down))
    refused(ValueError, r"down_weight has shape \(4, 32, 64\)", down=down.mT)
    refused(ValueError, r"gate_up_weight has shape \(2, 64, 64\)", first=first[:2])
    refused(TypeError, "down_weight has dtype torch.bfloat16", down=down.bfloat16())
    refused(TypeError, "only a weight may be one", down_bias=down)
    refused(ValueError, "quantised differently", first=(down.mT, dense[:, :32]))
    refused(ValueError, "is not built for Packed", fp8="blockwise")
    refused(ValueError, "is not built for Packed", backend="torch-ascend910b")
    down.scales = down.scales[:, :3]
    refused(ValueError, "the scales of down_weight have shape")
    first.codes.untyped_storage().resize_(0)
    refused(RuntimeError, "storage of gate_up_weight has been freed", down=dense[:, :32].mT)
    for operation in (lambda p: p + 1, lambda p: p.zero_(), lambda p: p[:, :2], dense.copy_):
        with pytest.raises(RuntimeError, match="is not built for a Packed"):
            operation(down)
