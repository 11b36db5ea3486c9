"""A caller's mistake gets an error that names it."""

import pytest
import torch

import tileweave
from tileweave_testing.accuracy import BACKENDS, DEVICE
from tileweave_testing.moe_cases import moe_case

CASE = moe_case()
GATE_UP, DOWN = CASE.experts
ARGUMENTS = {
    "x": CASE.x,
    "topk_ids": CASE.ids,
    "topk_weights": CASE.weights,
    "gate_up_weight": GATE_UP,
    "down_weight": DOWN,
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": CASE.x[:, :60]}, ValueError, r"down_weight has shape .* H = 60"),
        ({"x": CASE.x[:7]}, ValueError, r"topk_ids has shape \(8, 2\) and x has \(7, 64\)"),
        ({"x": CASE.x.double()}, TypeError, "x has dtype torch.float64"),
        ({"x": CASE.x.half()}, TypeError, "gate_up_weight has dtype torch.float32 and x has"),
        ({"x": CASE.x.numpy()}, TypeError, "x is a ndarray"),
        ({"topk_ids": CASE.ids.float()}, TypeError, "topk_ids has dtype torch.float32"),
        ({"topk_weights": CASE.weights[:, :1]}, ValueError, "topk_weights has shape"),
        ({"down_weight": DOWN.to("meta")}, ValueError, "down_weight is on device meta"),
        ({"down_weight": DOWN[:3]}, ValueError, r"gate_up_weight has shape .* \(3, 64, 64\)"),
        ({"gate_up_weight": (GATE_UP,) * 3}, TypeError, r"one tensor or a \(gate, up\) pair"),
        ({"layout": "EIO"}, ValueError, r"layout='EIO' needs \[L, I, H\]"),
        ({"layout": "OIE"}, ValueError, "layout='OIE' is unknown"),
        ({"swiglu_limit": 0}, ValueError, "swiglu_limit=0 must be positive and finite"),
        ({"swiglu_limit": float("inf")}, ValueError, "swiglu_limit=inf"),
        ({"swiglu_limit": "10"}, TypeError, "swiglu_limit='10' must be a number"),
        ({"backend": "cuda"}, ValueError, "backend='cuda' is unknown"),
        ({"backend": None}, TypeError, "backend=None must be a backend's name"),
        ({"swiglu_limit": 1e300}, ValueError, "finite in float32"),
        ({"x": CASE.x.to_sparse()}, TypeError, "x has layout torch.sparse_coo"),
        ({"main_grads": (GATE_UP, DOWN[:1].expand_as(DOWN))}, ValueError, "share memory"),
        ({"transport": "post"}, ValueError, "transport='post' is unknown"),
        ({"launch": "fused"}, ValueError, "launch='fused' is unknown"),
        ({"main_grads": (GATE_UP,)}, TypeError, "one tensor for each of"),
        ({"main_grads": (GATE_UP.half(), DOWN)}, TypeError, r"main_grads\[0\] is torch.float16"),
        ({"main_grads": (GATE_UP, DOWN.mT)}, ValueError, r"main_grads\[1\] has shape"),
    ],
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        tileweave.mega_moe(**ARGUMENTS | change)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bad_id", [4, -2, 2**32 + 1])
def test_bad_expert_id_raises_once(backend, bad_id):
    case = moe_case(device=DEVICE)
    ids = case.ids.clone()
    ids[5, 1] = bad_id

    def run():
        case.with_ids(ids).start(backend=backend)
        if DEVICE.type == "cuda":
            tileweave.check()

    with pytest.raises(ValueError, match=rf"expert id {bad_id}, outside \[0, 4\)"):
        run()
    tileweave.check()


@pytest.mark.gpu
def test_on_a_gpu_a_bad_id_is_masked_and_raises_at_a_later_call():
    case = moe_case(device=DEVICE)
    y, _ = case.with_ids(case.ids.masked_fill(case.ids == 1, 99)).start()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="expert id 99"):
        case.start()
    assert torch.equal(y, case.with_ids(case.ids.masked_fill(case.ids == 1, -1)).start()[0])


def test_a_named_backend_never_falls_back(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"backend='triton' cannot run: .*TRITON_INTERPRET=1"):
        tileweave.mega_moe(**ARGUMENTS, backend="triton")


def test_module_checks_its_arguments():
    with pytest.raises(ValueError, match="backend='cuda' is unknown"):
        tileweave.MegaMoe(64, 32, 4, 2, backend="cuda")
    with pytest.raises(TypeError, match=r"dtype=torch\.int8"):
        tileweave.MegaMoe(64, 32, 4, 2, dtype=torch.int8)
    with pytest.raises(ValueError, match="num_experts=0 must be at least 1"):
        tileweave.MegaMoe(64, 32, 0, 2)
    with pytest.raises(ValueError, match="its last axis must be top_k=3"):
        tileweave.MegaMoe(64, 32, 4, 3)(CASE.x, CASE.ids, CASE.weights)
