"""The shifted form of mHC: against Megatron's own maths, across stages, and in checkpoints."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from tileweave_testing.megatron_cases import assert_same_training, case, names, run_selected
from tileweave_testing.ranks import run_ranks

SHIFTED = {"options": {"shifted": True}, "num_layers": 4}
HYBRID = {**SHIFTED, "mhc_learned_output_contract": False}
EACH_LAYER = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["mhc"]}

# Each starts from the weights of the same model under plain data parallelism.
LAYOUTS = {
    "recompute": (case(**SHIFTED), case(**SHIFTED, **EACH_LAYER)),
    "recompute_mhc": (case(**SHIFTED), case(**SHIFTED, **SELECTIVE, mhc_recompute_layer_num=3)),
    "pp2": (case(**SHIFTED), case(**SHIFTED, pp=2, deallocate_pipeline_outputs=True)),
    "virtual_pp2": (case(**SHIFTED), case(**SHIFTED, pp=2, vpp=2)),
}
LAYOUTS_FULL = {
    "tp2": (case(**SHIFTED), case(**SHIFTED, tp=2)),
    "hybrid_pp2": (case(**HYBRID, pattern="*E-E"), case(**HYBRID, pattern="*E|-E", pp=2)),
}


def train_beside_reference(rank):
    """The reference is the stock model, with each read handed the mix of the read before it."""
    import torch
    from megatron.core.transformer.hyper_connection import HyperConnectionModule

    from tileweave_testing.megatron_job import Job

    mixes = []

    def aggregate(module, streams, pre_mix):
        first_stream = torch.eye(module.n)[0].expand_as(pre_mix)
        previous = mixes.pop() if mixes else first_stream
        mixes.append(pre_mix)
        return weigh(streams, previous)

    def weigh(streams, mix):
        return (streams.unflatten(-1, (mix.shape[-1], -1)) * mix.unsqueeze(-1)).sum(-2)

    close = staticmethod(lambda streams, _: weigh(streams, mixes.pop()))
    with patch.multiple(HyperConnectionModule, aggregate=aggregate, output_contract=close):
        expected = Job(case(**SHIFTED), swapped=False).train()
    return expected, Job(case(**SHIFTED), swapped=True).train()


def test_it_matches_megatrons_maths_with_the_mix_delayed():
    ((expected, actual),) = run_ranks(1, train_beside_reference)
    assert "0.decoder.layers.0.mlp_hyper_connection.shifted_mapping_proj.weight" in actual["end"]
    for when in ("start", "end"):
        actual[when] = {name.replace("shifted_", ""): x for name, x in actual[when].items()}
    assert_same_training(expected, actual)


def train_both_layouts(root, named):
    from tileweave_testing.megatron_job import Job

    name, (plain, other) = named
    job = Job(plain, swapped=True)
    job.save(root / name, with_optimizer=False)
    return job.train(), Job(other, swapped=True, seed=1).load(root / name, False).train()


@pytest.fixture(scope="module")
def layouts(request, tmp_path_factory):
    cases = {name: (name, pair) for name, pair in (LAYOUTS | LAYOUTS_FULL).items()}
    train = partial(train_both_layouts, tmp_path_factory.mktemp("weights"))
    return run_selected(request, 2, train, cases)


@pytest.mark.parametrize("name", names(LAYOUTS, LAYOUTS_FULL))
def test_the_mix_crosses_stages_and_recomputed_spans(layouts, name):
    for expected, actual in layouts(name):
        assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-5)
        assert actual["norms"] == pytest.approx(expected["norms"], rel=3e-5)


def load_each_form_as_the_other(rank, root):
    from torch.distributed.checkpoint import CheckpointException

    from tileweave_testing.megatron_job import Job

    shifted = case(options={"shifted": True})
    jobs = {"shifted": Job(shifted, True), "classic": Job(replace(shifted, options={}), True)}
    for form, job in jobs.items():
        job.save(root / form, with_optimizer=False)
    for form, other in (("shifted", "classic"), ("classic", "shifted")):
        message = f"this model has {form} mHC and the checkpoint has {other} mHC"
        with pytest.raises(ValueError, match=message):
            jobs[form].models[0].load_state_dict(jobs[other].models[0].state_dict(), strict=False)
        with pytest.raises(ValueError, match=message):
            jobs[form].load(root / other, with_optimizer=False, strict="log_all")
        with pytest.raises(CheckpointException, match=r"mapping_proj\.weight from model not in"):
            jobs[form].load(root / other, with_optimizer=False)
    with pytest.raises(CheckpointException, match=r"mapping_proj\.weight from model not in"):
        Job(shifted, swapped=False).load(root / "shifted", with_optimizer=False)


def test_one_form_does_not_load_as_the_other(tmp_path):
    run_ranks(1, load_each_form_as_the_other, tmp_path)
