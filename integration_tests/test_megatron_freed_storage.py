"""Megatron frees the MoE's input after the forward, and refills it for the backward."""

import pytest

from tileweave_testing.megatron_cases import assert_same_training, case, run_selected, train_both

CASES = {
    f"{transport}_{module}": case(
        ep=2,
        mhc=module == "mhc",  # Beside mHC the norm is fused, and so is not recomputed.
        options={"transport": transport},
        recompute_granularity="selective",
        recompute_modules=[module],
    )
    for transport in ("push", "pull")
    for module in ("mhc", "layernorm")
}


@pytest.fixture(scope="module")
def two_ranks(request):
    return run_selected(request, 2, train_both, CASES)


@pytest.mark.parametrize("name", CASES)
def test_one_sided_transports_under_selective_recompute(two_ranks, name):
    for stock, swapped in two_ranks(name):
        assert_same_training(stock, swapped)
