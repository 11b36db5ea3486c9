"""What a swapped model does in a step, and what the adapter leaves alone."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from megatron.core.distributed.fsdp.src.megatron_fsdp.experimental.fully_shard import (
    _get_fsdp_class,
)
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tileweave_megatron import cpu, dispatch, specs, with_tileweave
from tileweave_megatron.hybrid import TileweaveHybridStack
from tileweave_recipes.trainers.megatron.layers import stock_layer_spec
from tileweave_testing import megatron_job
from tileweave_testing.adapters import assert_a_skipped_layer_is_noticed, watch_calls, watch_log
from tileweave_testing.megatron_cases import case, run_ranks
from tileweave_testing.megatron_job import Job, transformer_config
from tileweave_testing.megatron_settings import DSV4, PLAIN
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
    with watch_calls() as calls:
        job.step(0)
    num_micro_batches = megatron_job.GLOBAL_BATCH // megatron_job.MICRO_BATCH
    return [calls.count(name) / num_micro_batches for name in ("mega_mhc", "mhc_post_mix")]


@pytest.mark.parametrize(
    "value",
    [
        case(num_layers=3),
        case(num_layers=6, pattern="*E*E*-"),
        case(num_layers=3, ddp={"overlap_grad_reduce": True, "overlap_param_gather": True}),
    ],
)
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


def watch_expert_weights(rank, value):
    job = Job(value, swapped=True)
    job.step(0)  # Without a flat buffer, the first forward moves separate weights together.
    weights = list(experts_of(job).parameters())
    with patch.object(job.optimizer, "step", return_value=(True, 0, 0)), _Readers(weights) as seen:
        job.step(0)
    assert all(weight.main_grad.dtype == torch.float32 for weight in weights)
    assert all(weight.main_grad.norm() > 0 and weight.grad is None for weight in weights)
    return seen.names


@pytest.mark.parametrize(
    "value",
    [
        case(bf16=True),
        case(bf16=True, options={"stack_experts": False}, ddp=PLAIN),
        case(bf16=True, options={"dispatch": "megatron"}, spec="grouped"),
    ],
)
def test_only_the_kernels_read_the_expert_weights(value):
    (names,) = run_ranks(1, watch_expert_weights, value)
    assert names == {"tileweave::moe_forward", "tileweave::moe_backward"}


def copy_uneven_weights(rank):
    job = Job(case(options={"dispatch": "megatron"}), swapped=True)
    experts, copies = experts_of(job), []
    weight = experts.local_experts[1].linear_fc1.weight
    weight.data = torch.cat([weight.data] * 2)[len(weight) :]

    def note(tensors, stack=torch.stack):
        copies.append(StorageWeakRef((result := stack(tensors)).untyped_storage()))
        return result

    with patch.object(torch, "stack", note), watch_log() as log:
        y, _ = experts(torch.randn(8, 32), torch.tensor([2, 2, 2, 2]), torch.rand(8))
    assert "not evenly spaced" in log[0]
    held = [not copy.expired() for copy in copies]
    y.sum().backward()
    return held, bool(weight.main_grad.any())


def test_a_copy_of_uneven_weights_is_not_held_for_the_backward():
    assert run_ranks(1, copy_uneven_weights) == [([False], True)]


def build_on_hosts(rank):
    """Ranks 0 and 1 are an expert group, and so are 2 and 3, which hold copies of their experts."""
    found = []
    for hosts, options in (("aabb", {}), ("aaab", {}), ("aaab", {"transport": "collective"})):
        with patch("socket.gethostname", return_value=hosts[rank]), watch_log() as log:
            dispatch._multi_host.clear()
            mlp = Job(case(ep=2, options=options), swapped=True).models[0].decoder.layers[0].mlp
        found.append((type(mlp).__name__, sum("so Megatron's disp" in line for line in log)))
    return found


def test_auto_keeps_megatrons_layer_on_all_ranks_if_an_expert_group_spans_hosts():
    for rank, found in enumerate(run_ranks(4, build_on_hosts)):
        ours = ("TileweaveMoELayer", 0)
        assert found == [ours, ("MoELayer", rank == 0), ours]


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
    with pytest.raises(ValueError, match=r"Muon .* pass stack_experts=False"):
        job.step(0)


def test_a_matrix_optimizer_is_refused_before_its_first_step():
    run_ranks(1, step_as_under_muon)


def step_as_under_fsdp(rank):
    job = Job(case(), swapped=True)
    experts_of(job).__class__ = _get_fsdp_class(type(experts_of(job)))
    with pytest.raises(ValueError, match=r"FSDP .* pass dispatch='megatron'"):
        job.step(0)


def test_our_dispatch_is_refused_where_fsdp_has_taken_the_experts():
    run_ranks(1, step_as_under_fsdp)


def draw_grouped_experts(rank):
    for settings in ({"ep": 2}, {"tp": 2}, {"tp": 2, "use_cpu_initialization": True, "bf16": True}):
        stock, ours = (Job(case(spec="grouped", **settings), swap) for swap in (False, True))
        assert type(experts_of(stock)) is TEGroupedMLP
        torch.testing.assert_close(ours.weights(), stock.weights(), rtol=0, atol=0)


def test_a_seed_gives_the_weights_of_grouped_experts():
    run_ranks(2, draw_grouped_experts)


def step_with_a_capacity(rank):
    keywords = {}
    with watch_calls(keywords):
        Job(case(ep=2, options={"capacity": 64, "timeout": 30}), swapped=True).step(0)
    with pytest.raises(ValueError, match="capacity=1"):
        Job(case(ep=2, options={"capacity": 1}), swapped=True).step(0)
    return keywords["capacity"], keywords["timeout"]


def test_capacity_and_timeout_reach_mega_moe():
    assert run_ranks(2, step_with_a_capacity) == [(64, 30)] * 2


def skip_a_layer(rank):
    model = Job(case(ep=2, spec="megatron", mhc=False, mtp_num_layers=1), swapped=True).models[0]
    first, second, prediction = (m for m in model.modules() if hasattr(m, "router"))
    assert first.layer_number == prediction.layer_number
    for other in (second, prediction):
        assert_a_skipped_layer_is_noticed(rank, [first, other], torch.randn(8, 2, 32))


def test_a_rank_that_skips_a_layer_stops_every_rank():
    run_ranks(2, skip_a_layer)


def test_one_line_says_what_was_swapped_and_what_was_left():
    config = transformer_config(num_layers=3, moe_layer_freq=[0, 1, 1])
    moe, dense = (stock_layer_spec(config, has_experts) for has_experts in (True, False))
    hidden = replace(moe, submodules=replace(moe.submodules, mlp=lambda **_: None))
    with watch_log() as log:
        with_tileweave(TransformerBlockSubmodules([dense, moe, moe]), config)
        with_tileweave(TransformerBlockSubmodules([moe, hidden, hidden]), config)
        with_tileweave(
            TransformerBlockSubmodules([]),
            transformer_config(enable_mhc_connections=False, mtp_num_layers=1),
        )
    start = "tileweave_megatron swapped mHC, the routed experts, the token dispatcher; left"
    assert log[0] == f"INFO {start} nothing"
    assert log[1] == (
        f"WARNING {start} a MoE layer and 1 more (the spec's MoE layer is <lambda>, whose own "
        "behaviour would be lost in the swap)"
    )
    assert "; left the multi-token prediction layers (on a stage with no decoder" in log[2]


def build_stack(rank):
    def without_config(spec, config, **keywords):
        return with_tileweave(spec, **keywords)

    found = []
    for settings in ({}, {"unchecked": {"moe_mlp_glu_interleave_size": 8}}):
        with watch_log() as log, patch.object(megatron_job, "with_tileweave", without_config):
            model = Job(case(**DSV4, **settings), swapped=True).models[0]
        found.append((*log, {type(m).__name__ for m in model.modules() if hasattr(m, "router")}))
    return found


def test_a_stack_without_a_config_chooses_and_logs_when_it_is_built():
    [[(first, ours), (second, stock)]] = run_ranks(1, build_stack)
    assert first.endswith("swapped mHC, the routed experts, the token dispatcher; left nothing")
    assert "swapped mHC; left the routed experts" in second
    assert (ours, stock) == ({"TileweaveMoELayer"}, {"MoELayer"})


def exchange_plain_state(rank):
    stock = Job(case(), swapped=False)
    ours = Job(case(), swapped=True, seed=1)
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
