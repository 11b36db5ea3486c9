"""What a swapped model does in a step, and what the adapter leaves alone."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch.utils._python_dispatch import TorchDispatchMode

import tileweave
from tileweave_megatron import cpu, specs, with_tileweave
from tileweave_megatron.hybrid import TileweaveHybridStack
from tileweave_testing import megatron_job
from tileweave_testing.megatron_cases import case, run_ranks
from tileweave_testing.megatron_job import Job, transformer_config
from tileweave_testing.megatron_specs import SPECS


def experts_of(job):
    return job.models[0].decoder.layers[0].mlp.experts


def test_the_spec_and_config_given_are_not_changed():
    config = transformer_config(moe_shared_expert_overlap=True)
    spec = SPECS["layer"](config)
    before = repr(spec), dict(vars(config))
    once = with_tileweave(spec, config)
    assert (repr(spec), vars(config)) == before
    assert repr(with_tileweave(once, config)) == repr(once) != repr(spec)


def test_megatrons_default_stack_has_a_named_spec():
    assert specs.hybrid.module is TileweaveHybridStack


def test_cpu_support_changes_nothing_on_a_gpu_and_can_be_undone():
    def state():
        return [dict(vars(owner)) for owner in (torch.cuda, torch.distributed)], torch.empty

    with patch.object(torch.cuda, "is_available", return_value=True):
        before = state()
        cpu.enable()
        assert state() == before
        cpu.enable(force=True)
        assert state() != before
        cpu.disable()
        assert state() == before


def count_mhc_calls(rank, value):
    job = Job(value, swapped=True)
    calls = Counter()

    def counted(function, *args, **keywords):
        calls[function.__name__] += 1
        return function(*args, **keywords)

    functions = (tileweave.mega_mhc, tileweave.mhc_post_mix)
    with patch.multiple(tileweave, **{f.__name__: partial(counted, f) for f in functions}):
        job.step(0)
    num_micro_batches = megatron_job.GLOBAL_BATCH // megatron_job.MICRO_BATCH
    return [calls[function.__name__] / num_micro_batches for function in functions]


@pytest.mark.parametrize("value", [case(num_layers=3), case(num_layers=6, pattern="*E*E*-")])
def test_six_sublayers_take_six_fused_calls_and_one_last_write(value):
    assert run_ranks(1, count_mhc_calls, value) == [[6, 1]]


class _Readers(TorchDispatchMode):
    """Notes each operator that is handed one of `weights` and does more than view it."""

    def __init__(self, weights):
        super().__init__()
        self.addresses, self.names = {weight.data_ptr() for weight in weights}, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        if not operator.is_view and any(x.data_ptr() in self.addresses for x in tensors):
            self.names.add(operator.name())
        return operator(*args, **kwargs or {})


def watch_expert_weights(rank):
    job = Job(case(bf16=True), swapped=True)
    weights = list(experts_of(job).parameters())
    with patch.object(job.optimizer, "step", return_value=(True, 0, 0)), _Readers(weights) as seen:
        job.step(0)
    assert all(weight.main_grad.dtype == torch.float32 for weight in weights)
    assert all(weight.main_grad.norm() > 0 and weight.grad is None for weight in weights)
    return seen.names


def test_only_the_kernels_read_the_expert_weights():
    (names,) = run_ranks(1, watch_expert_weights)
    assert names - {"aten::empty_like"} == {"tileweave::moe_forward", "tileweave::moe_backward"}


def accumulate_with_idle_experts(rank):
    experts = experts_of(Job(case(), swapped=True))
    for weight in experts.parameters():
        weight.main_grad.fill_(0.25)
    ids = torch.tensor([[0]] * 5 + [[2]] * 3)
    experts(torch.randn(8, 32), ids, torch.rand(8, 1)).sum().backward()
    return [
        (weight.main_grad == 0.25).flatten(1).all(1).tolist() for weight in experts.parameters()
    ]


def test_an_idle_experts_main_grad_is_unchanged():
    assert run_ranks(1, accumulate_with_idle_experts) == [[[False, True, False, True]] * 2]


def step_as_under_muon(rank):
    job = Job(case(), swapped=True)
    experts_of(job).down_weight.expert_tp = True  # Muon itself is in a package of its own.
    with pytest.raises(ValueError, match=r"Muon .* use optimizer='adam'"):
        job.step(0)


def test_a_matrix_optimizer_is_refused_before_its_first_step():
    run_ranks(1, step_as_under_muon)


def exchange_plain_state(rank):
    """Transformer Engine's grouped experts are named in the spec, but never built."""

    def grouped(config, vp_stage):
        spec = SPECS["layer"](config)
        spec.submodules.mlp.keywords["submodules"].experts = partial(TEGroupedMLP, submodules=None)
        return spec

    stock = Job(case(), swapped=False)
    ours = Job(case(), swapped=True, seed=1)
    with patch.dict(megatron_job.SPECS, grouped=grouped):
        from_engine = Job(case(spec="grouped"), swapped=True, seed=2)
    back = Job(case(), swapped=False, seed=3)
    for source, target in ((stock, from_engine), (from_engine, ours), (ours, back)):
        target.models[0].load_state_dict(source.models[0].state_dict())
    return stock.weights(), back.weights(), from_engine.weights()


def test_plain_state_dicts_keep_megatrons_names():
    ((stock, back, grouped),) = run_ranks(1, exchange_plain_state)
    torch.testing.assert_close(back, stock, rtol=0, atol=0)
    stem = "0.decoder.layers.1.mlp.experts"
    assert torch.equal(
        grouped[f"{stem}.linear_fc1.weight3"], stock[f"{stem}.local_experts.3.linear_fc1.weight"]
    )
