"""Megatron's FP8 settings reach the routed experts of the layers that they are meant for."""

from unittest.mock import patch

import pytest

import tileweave
from tileweave_megatron import with_tileweave
from tileweave_testing.megatron_cases import case, run_ranks
from tileweave_testing.megatron_job import GLOBAL_BATCH, MICRO_BATCH, Job, transformer_config
from tileweave_testing.megatron_specs import SPECS

BLOCKWISE = {"fp8": "e4m3", "fp8_recipe": "blockwise"}
ENDS = {"first_last_layers_bf16": True, "num_layers": 3, "mhc": False}
ON = "blockwise"


def recipes_in_a_step(rank, value):
    job, seen = Job(value, swapped=True), []

    def watched(op):
        return lambda *args, **keywords: seen.append(keywords["fp8"]) or op(*args, **keywords)

    ops = (tileweave.mega_moe, tileweave.grouped_experts)
    with patch.multiple(tileweave, **{op.__name__: watched(op) for op in ops}):
        job.step(0)
    assert all(weight.isfinite().all() for weight in job.models[0].parameters())
    return seen[: len(seen) * MICRO_BATCH // GLOBAL_BATCH]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (case(**ENDS, unchecked=BLOCKWISE), [[None, ON, None]]),
        full(
            case(**ENDS, unchecked=BLOCKWISE, options={"dispatch": "megatron"}), [[None, ON, None]]
        ),
        full(case(**ENDS | {"num_layers": 4}, pp=2, unchecked=BLOCKWISE), [[None, ON], [ON, None]]),
        full(case(**ENDS, mtp_num_layers=1, unchecked=BLOCKWISE), [[None, ON, None, ON]]),
        full(case(**ENDS, pattern="EEE", unchecked=BLOCKWISE), [[None, ON, None]]),
        full(case(options={"fp8": ON, "stack_experts": False}), [[ON, ON]]),
    ],
)
def test_the_layers_that_run_in_fp8(value, expected):
    assert run_ranks(len(expected), recipes_in_a_step, value) == expected


def test_a_backend_without_fp8_is_refused():
    config = transformer_config()
    spec = SPECS["layer"](config)
    vars(config).update(BLOCKWISE)
    with pytest.raises(ValueError, match="backend='native' is not built for fp8"):
        with_tileweave(spec, config, backend="native")
