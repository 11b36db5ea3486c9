"""A caller's mistake gets an error that names its cause."""

import math

import pytest
import torch

from tileweave import MegaMhc, MegaMhcGrad, mega_mhc, mhc_post_mix
from tileweave_kernels.common.mhc import MhcInputs
from tileweave_testing.accuracy import DEVICE
from tileweave_testing.mhc_cases import mhc_case

CASE = mhc_case(3, 16, shifted=True)


@pytest.mark.parametrize("name", sorted(set(MhcInputs._fields) - {"residual"}))
@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        (lambda x: x[..., 1:], ValueError, "has shape"),
        (lambda x: x.double(), TypeError, "has dtype torch.float64"),
        (lambda x: x.to("meta"), ValueError, "is on device meta"),
        (lambda x: x.tolist(), TypeError, "is a list"),
    ],
    ids=["shape", "dtype", "device", "type"],
)
def test_a_wrong_tensor(name, spoil, error, cause):
    with pytest.raises(error, match=f"^{name} {cause}"):
        mega_mhc(*CASE.inputs._replace(**{name: spoil(getattr(CASE.inputs, name))}))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"residual": None}, TypeError, "residual is a NoneType"),
        ({"residual": torch.ones(16)}, ValueError, r"residual has shape \[16\]"),
        ({"residual": torch.ones(3, 4, 0)}, ValueError, "at least 1"),
        ({"residual": torch.ones(3, 4, 16).long()}, TypeError, "residual has dtype torch.int64"),
        ({"previous_post_mix": None}, ValueError, "previous_post_mix is None"),
        ({"phi": None}, TypeError, "phi is a NoneType"),
        ({"phi": CASE.inputs.phi.bfloat16()}, TypeError, "must be torch.float32"),
    ],
)
def test_wrong_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        mega_mhc(*CASE.inputs._replace(**inputs))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("num_iters", 0, ValueError),
        ("num_iters", 2.0, TypeError),
        ("token_tile", -1, ValueError),
        ("hc_eps", -1e-6, ValueError),
        ("norm_eps", math.nan, ValueError),
        ("projection_eps", "small", TypeError),
        ("backend", None, TypeError),
    ],
)
def test_a_wrong_keyword(name, value, error):
    with pytest.raises(error, match=f"^{name}="):
        mega_mhc(*CASE.inputs, **{name: value})
    with pytest.raises(error, match=f"^{name}="):
        MegaMhc(16, **{name: value})


def test_a_backend_that_cannot_run_never_falls_back():
    with pytest.raises(ValueError, match="backend='cuda' is unknown"):
        mega_mhc(*CASE.inputs, backend="cuda")
    with pytest.raises(ValueError, match="backend='triton' cannot run: the tensors are on meta"):
        mega_mhc(*(x.to("meta") for x in CASE.inputs), backend="triton")
    with pytest.raises(ValueError, match=r"9 streams.*backend='torch'"):
        mega_mhc(*mhc_case(1, 8, 9, device=DEVICE).inputs, backend="triton")


def test_the_ends_of_a_chain():
    module = MegaMhc(16)
    with pytest.raises(ValueError, match=r"embedding has shape \[3, 8\]"):
        module.open(torch.ones(3, 8))
    with pytest.raises(ValueError, match=r"residual has shape \[3, 2, 16\]"):
        module.close(None, torch.ones(3, 2, 16), None, None, None)
    with pytest.raises(TypeError, match="previous_output is None"):
        mhc_post_mix(None, CASE.inputs.residual, None, None)


def test_the_backward_checks_its_gradients_and_cache():
    *_, cache = mega_mhc(*CASE.inputs, return_cache=True)
    backward, other = MegaMhcGrad(), mhc_case(4, 16, shifted=True)
    with pytest.raises(TypeError, match="return_cache=True"):
        backward(*CASE.grads, *CASE.inputs, None)
    with pytest.raises(ValueError, match="grad_new_residual has shape"):
        backward(*other.grads, *CASE.inputs, cache)
    with pytest.raises(ValueError, match=r"cache is for a residual of \[3, 4, 16\]"):
        backward(*other.grads, *other.inputs, cache)
    with pytest.raises(ValueError, match="other inputs were None"):
        backward(*CASE.grads, *CASE.inputs._replace(previous_pre_mix=None), cache)
