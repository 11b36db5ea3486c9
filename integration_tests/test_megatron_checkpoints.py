"""Megatron's distributed checkpoints go from stock to Tileweave and back, and across layouts."""

import tarfile
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from tileweave_testing.megatron_cases import case, names, run_ranks, run_selected
from tileweave_testing.megatron_settings import DEEPEP, PLAIN

MEGATRONS, UNSTACKED = {"dispatch": "megatron"}, {"stack_experts": False}
IN_MEMORY_ORDER = {"distrib_optim_sharding_type": "dp_reshardable"}

# The stock job, the Tileweave job that takes over from it, and keywords of each save and load.
TRIPS = {
    "ep2_to_ep4": (case(ep=2), case(ep=4), {}),
    "ep2_weights_to_ep1": (case(ep=2), case(), {"with_optimizer": False}),
}
TRIPS_FULL = {
    "plain_optimizer": (case(ep=2, ddp=PLAIN), case(ep=2, ddp=PLAIN), {}),
    "ep2_to_tp2_ep2": (case(ep=2), case(ep=2, tp=2), {}),
    "megatrons_dispatch": (case(ep=2), case(ep=2, tp=2, options=MEGATRONS), {}),
    "unstacked": (case(ep=2), case(ep=4, options=UNSTACKED), {}),
    "bf16": (case(ep=2, bf16=True), case(ep=2, bf16=True), {}),
    "key_for_each_expert": (case(ep=2), case(ep=2, tp=2), {"singleton_local_shards": True}),
    "hybrid": (case(ep=2, pattern="*E"), case(ep=4, pattern="*E"), {}),
    "dense_among_moe": 2 * (case(ep=2, spec="megatron", moe_layer_freq=2),) + ({},),
    "tp2_ep2_to_pp2_ep2": (case(ep=2, tp=2), case(ep=2, pp=2), {}),
}


def round_trip(root, trip):
    from megatron.core.dist_checkpointing import load_plain_tensors

    from tileweave_testing.megatron_job import Job

    name, (stock_case, our_case, keywords) = trip
    first, second = root / f"{name}-stock", root / f"{name}-tileweave"
    later = range(1, 3)  # The second of these steps shows the optimizer's state.

    stock = Job(stock_case, swapped=False)
    stock.step(0)
    stock.save(first, **keywords)
    back = Job(stock_case, swapped=False, seed=1)
    expected = stock if keywords.get("with_optimizer", True) else back.load(first, **keywords)
    expected = expected.train(later)

    ours = Job(our_case, swapped=True, seed=2).load(first, **keywords)
    ours.save(second, **keywords)
    resumed = ours.train(later)
    returned = Job(stock_case, swapped=False, seed=3).load(second, **keywords).train(later)
    stored = [_tensors(load_plain_tensors(str(folder))) for folder in (first, second)]
    return expected, resumed, returned, stored


def _tensors(state):
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


@pytest.fixture(scope="module")
def trips(request, tmp_path_factory):
    cases = {name: (name, trip) for name, trip in (TRIPS | TRIPS_FULL).items()}
    return run_selected(request, 4, partial(round_trip, tmp_path_factory.mktemp("saved")), cases)


@pytest.mark.parametrize("name", names(TRIPS, TRIPS_FULL))
def test_stock_to_tileweave_and_back(trips, name):
    with_optimizer = (TRIPS | TRIPS_FULL)[name][2].get("with_optimizer", True)
    for expected, resumed, returned, (by_stock, by_tileweave) in trips(name):
        torch.testing.assert_close(by_tileweave, by_stock, rtol=0, atol=0)
        moments = [key for key in by_stock if "exp_avg" in key and ".experts." in key]
        assert bool(moments) == with_optimizer

        close = 2e-2 if name == "bf16" else 1e-5
        assert resumed["losses"] == pytest.approx(expected["losses"], rel=close)
        assert resumed["norms"] == pytest.approx(expected["norms"], rel=5 * close)

        assert returned["losses"] == expected["losses"]
        torch.testing.assert_close(returned["end"], expected["end"], rtol=0, atol=0)


def carry_optimizer_to_ep1(rank, root):
    """Megatron's own load cannot do this, for stock models either, so it takes the trainer's."""
    from megatron.core.dist_checkpointing import load_plain_tensors

    from tileweave_recipes.trainers.megatron import checkpoint
    from tileweave_testing.megatron_job import Job

    job = Job(case(ep=2), swapped=True)
    job.step(0)
    checkpoint.save(job.models[0], job.optimizer, root / "ep2")
    job = Job(case(), swapped=True, seed=1)
    checkpoint.start_adam_state(job.optimizer)
    checkpoint.load(job.models[0], job.optimizer, root / "ep2")
    checkpoint.save(job.models[0], job.optimizer, root / "ep1")
    return [_tensors(load_plain_tensors(str(root / name))) for name in ("ep2", "ep1")]


def test_optimizer_state_goes_from_ep2_to_ep1(tmp_path):
    (saved, carried), _ = run_ranks(2, carry_optimizer_to_ep1, tmp_path)
    torch.testing.assert_close(carried, saved, rtol=0, atol=0)
    moments = saved["optimizer.state.exp_avg.decoder.layers.mlp.experts.experts.linear_fc1.weight"]
    assert len(moments.flatten(-2).unflatten(-1, (2, -1)).norm(dim=-1).unique()) == 2 * 4 * 2


def resume_in_memory_order(rank, root):
    from tileweave_testing.megatron_job import Job

    ways = {"stock": None, "stacked": {}, "unstacked": UNSTACKED, "megatrons": MEGATRONS}

    def job(way, seed):
        return Job(case(ep=2, num_layers=1, options=ways[way]), ways[way] is not None, seed)

    outcomes = {}
    for writer in ("stock", "stacked", "megatrons"):
        (first := job(writer, 0)).step(0)
        first.save(root / writer, **IN_MEMORY_ORDER)
        expected = first.train(range(1, 3))["losses"]
        readers = ("stock", "stacked", "unstacked")
        for reader, strict in product(readers, ("assume_ok_unexpected", "log_all")):
            try:
                second = job(reader, 1).load(root / writer, strict=strict, **IN_MEMORY_ORDER)
                result = second.train(range(1, 3))["losses"] == pytest.approx(expected, rel=1e-5)
            except (Exception, CheckpointException) as error:
                result = str(error).partition("not in state dict")[0]
            outcomes[writer, reader, strict] = result
    return outcomes


@pytest.mark.full
def test_optimizer_state_in_memory_order_loads_or_is_refused(tmp_path):
    outcomes, _ = run_ranks(2, resume_in_memory_order, tmp_path)
    for (writer, reader, strict), result in outcomes.items():
        if (writer == "stacked") == (reader == "stacked"):
            assert result is True
        elif (reader, strict) == ("stacked", "assume_ok_unexpected"):
            assert "stacked_by_tileweave_for_dp_reshardable" in result
        else:
            assert "mlp.experts" in result


def resume_stored_stacks(rank, folder):
    from tileweave_testing.megatron_job import Job
    from tileweave_testing.megatron_stand_ins import engine_layers

    def small(**settings):
        sizes = {"hidden_size": 8, "moe_ffn_hidden_size": 4}
        return case(
            num_layers=1, mhc=False, moe_shared_expert_intermediate_size=4, **sizes, **settings
        )

    def resume(strict="assume_ok_unexpected", **settings):
        job = Job(small(**settings), swapped=True, seed=1)
        return job.load(folder, strict=strict, **IN_MEMORY_ORDER).train(range(1, 4))["losses"]

    found, mxfp8 = [resume()], {"fp8": "e4m3", "fp8_recipe": "mxfp8"}
    for strict in ("assume_ok_unexpected", "log_all", "raise_all"):
        with engine_layers(), pytest.raises(ValueError, match="Pass dispatch='tileweave'"):
            resume(strict, unchecked=mxfp8)
    for settings in (mxfp8, {"moe_token_dispatcher_type": "flex"}):
        found.append(resume(unchecked=settings, options={"dispatch": "tileweave"}))
    return found, Job(small(), swapped=False).train(range(4))["losses"]


@pytest.mark.full
def test_stored_optimizer_state_of_stacked_experts_resumes_or_its_keyword_is_named(tmp_path):
    """The file is that job's own, from seed 0 and after one step."""
    with tarfile.open(
        Path(__file__).parent / "formats/stacked-dp-reshardable-v1.tar.gz"
    ) as archive:
        archive.extractall(tmp_path, filter="data")
    [(found, expected)] = run_ranks(1, resume_stored_stacks, tmp_path)
    for losses in found:
        assert losses == pytest.approx(expected[1:], rel=1e-5)


def resume_beside_deepep(rank, folder):
    from tileweave_testing.megatron_job import Job
    from tileweave_testing.megatron_stand_ins import deep_ep

    def job(**options):
        return Job(case(**DEEPEP, num_layers=1, mhc=False, options=options), swapped=True)

    (first := job(dispatch="tileweave")).step(0)
    first.save(folder, **IN_MEMORY_ORDER)
    with deep_ep(), pytest.raises(ValueError, match="Pass dispatch='tileweave'"):
        job().load(folder, **IN_MEMORY_ORDER)


@pytest.mark.full
def test_stacks_that_replaced_deepep_name_their_keyword(tmp_path):
    run_ranks(2, resume_beside_deepep, tmp_path)
