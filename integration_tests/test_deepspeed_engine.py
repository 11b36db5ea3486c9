"""The MoE replacement under the real engine, against the stock layer and against one process."""

import itertools
import warnings
from functools import partial

import deepspeed
import pytest
import torch
from deepspeed.utils import groups
from torch.utils.checkpoint import checkpoint

from tileweave_deepspeed import MoE, replace_moe
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_recipes.trainers.deepspeed.grid import Grid, forget_groups
from tileweave_recipes.trainers.deepspeed.layers import SwiGlu
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.adapters import assert_a_skipped_layer_is_noticed
from tileweave_testing.deepspeed_cases import (
    HIDDEN,
    WIDTH,
    Net,
    batch,
    make_engine,
    sgd,
    start_deepspeed,
    train,
    updates,
)
from tileweave_testing.ranks import run_ranks

STAGES = (0, 1, 2)


def start():
    start_deepspeed()
    warnings.filterwarnings("error", message=".*each forward copies")


def assert_same_updates(actual, expected, label, tolerance=1e-4):
    for name, update in actual.items():
        assert relative_error(update, expected[name]) < tolerance, f"{label}: {name}"


def one_process(model, steps, clip=None):
    """The stock layer, with no engine, on each step's batches. Returns updates and norms."""
    optimizer, before, norms = sgd(model.parameters()), model.weights(), []
    for batches in steps:
        optimizer.zero_grad()
        torch.stack([model(x) for x in batches]).mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf))
        optimizer.step()
    return updates(model, before), norms


def whole_model(**options):
    model = Net(**options)
    assert model.first_expert == 0
    return model


def _layouts_equal_one_process(rank, world, ep_sizes):
    start()
    steps = [[batch(2 * s + m, r) for m in range(2) for r in range(world)] for s in range(2)]
    expected, norms = one_process(whole_model(), steps, clip=0.5)
    assert norms[0] > 0.5
    for ep, stage in itertools.product(ep_sizes, STAGES):
        model = Net(ep, moe=MoE)
        before = model.weights()
        engine = make_engine(model, stage, gradient_clipping=0.5, gradient_accumulation_steps=2)
        train(engine, [batch(index, rank) for index in range(4)])
        assert_same_updates(updates(model, before), expected, f"ep {ep}, ZeRO {stage}")
        if stage:
            assert_matches(engine.get_global_grad_norm(), norms[-1])


def test_clipped_accumulated_sgd_steps_equal_one_process_at_ep_1_and_2():
    run_ranks(2, _layouts_equal_one_process, 2, (1, 2))


@pytest.mark.full
def test_clipped_accumulated_sgd_steps_equal_one_process_on_four_ranks():
    run_ranks(4, _layouts_equal_one_process, 4, (2, 4))


def _ranks_use_different_experts(rank):
    def build(**options):
        model = whole_model(**options)
        model.stem.weight.data.copy_(torch.eye(HIDDEN))
        for layer in model.layers:
            layer.deepspeed_moe.gate.wg.weight.data[:, 0] = torch.tensor([1, 1, -1, -1])
        return model

    start()
    batches = [batch(0, data_rank) for data_rank in range(2)]
    batches[0][:, 0], batches[1][:, 0] = 10, -10
    expected, _ = one_process(build(), [batches], clip=1.0)
    for stage in STAGES:
        model = build(moe=MoE)
        before = model.weights()
        train(make_engine(model, stage, gradient_clipping=1.0), [batches[rank]])
        counts = model.layers[0].deepspeed_moe.exp_counts.tolist()
        assert counts == [[8, 8, 0, 0], [0, 0, 8, 8]][rank]
        assert_same_updates(updates(model, before), expected, f"ZeRO {stage}", 1e-3)


def test_data_parallel_ranks_that_use_different_experts_do_not_stall():
    run_ranks(2, _ranks_use_different_experts)


def one_large_step(model, rank, stage, dtype=torch.float32, **config):
    """The updates of a step that dwarfs the rounding of a 16-bit weight."""
    engine = make_engine(model, stage, dtype, partial(torch.optim.SGD, lr=100), **config)
    before = model.weights()
    torch.manual_seed(rank)
    # At ZeRO 0, DeepSpeed divides the gradients by the loss scale but does not apply it.
    scale = engine.optimizer.loss_scale if (stage, dtype) == (0, torch.float16) else 1
    engine.backward(scale * engine(batch(0, rank, 24), aux_weight=0.1))
    engine.step()
    assert engine.skipped_steps == 0
    return updates(model, before)


def _dtypes_match_stock(rank):
    start()
    # With every expert chosen, rounding cannot change the routes.
    exact = one_large_step(Net(2, k=4), rank, 0)
    for stage, dtype in itertools.product(STAGES, (torch.bfloat16, torch.float16)):
        stock = one_large_step(Net(2, k=4), rank, stage, dtype)
        ours = one_large_step(Net(2, k=4, moe=MoE), rank, stage, dtype)
        # Errors add up over two layers, and vary too much between weights to compare one by one.
        assert_same_updates(ours, exact, f"ZeRO {stage}, {dtype}", 3 * TOLERANCE[dtype])
        error, stock_error = (
            sum(relative_error(run[name], exact[name]) for name in exact) for run in (ours, stock)
        )
        assert error < 1.5 * stock_error

    for stage in STAGES:
        model = Net(2, moe=MoE)
        scaling = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
        engine = make_engine(model, stage, fp16=scaling)
        before = model.weights()
        engine.backward(engine(batch(0, rank)) * (1e9 if rank else 1))
        engine.step()
        assert engine.skipped_steps == 1
        assert not any(update.any() for update in updates(model, before).values())
        assert train(engine, [batch(1, rank)]).isfinite().all()
        assert engine.skipped_steps == 1

    autocast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    ours = one_large_step(Net(2, k=4, moe=MoE), rank, 2, **autocast)
    assert_same_updates(ours, exact, "autocast", 3 * TOLERANCE[torch.bfloat16])

    noisy = {"drop_tokens": True, "noisy_gate_policy": "Jitter", "use_residual": True}
    for k in (1, 2, 3):
        stock = one_large_step(Net(2, k=k, **noisy), rank, 2)
        ours = one_large_step(replace_moe(Net(2, k=k, **noisy)), rank, 2, wall_clock_breakdown=True)
        assert_same_updates(ours, stock, f"k = {k}")


@pytest.mark.full
def test_16_bit_training_loss_scaling_and_dropping_match_the_stock_layer():
    run_ranks(2, _dtypes_match_stock)


def _other_buffer_layouts(rank):
    start_deepspeed()
    offload = {"offload_optimizer": {"device": "cpu"}}
    for zero in ({"round_robin_gradients": True}, {"overlap_comm": True}, offload):
        config = {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
        stock = one_large_step(Net(), rank, 2, **config)
        ours = one_large_step(Net(moe=MoE), rank, 2, **config)
        assert_same_updates(ours, stock, zero)


@pytest.mark.full
def test_zero_options_that_move_the_weights():
    run_ranks(2, _other_buffer_layouts)


def _late_conversion(rank):
    start()
    with pytest.raises(ValueError, match=r"before deepspeed\.initialize"):
        replace_moe(make_engine(Net(), 1))


def test_a_late_conversion_is_refused():
    run_ranks(1, _late_conversion)


def _checkpointing_changes_no_bit(rank):
    start()
    wraps = [
        None,
        partial(checkpoint, use_reentrant=False),
        partial(checkpoint, use_reentrant=True),
        deepspeed.checkpointing.checkpoint,
    ]
    weights = []
    for wrap in wraps:
        model = Net(2, moe=MoE, wrap=wrap)
        batches = [batch(step, rank, (5, 9)[rank]) for step in range(2)]
        train(make_engine(model, 2), batches, aux_weight=0.1)
        weights.append(model.weights())
    for other in weights[1:]:
        torch.testing.assert_close(other, weights[0], rtol=0, atol=0)


@pytest.mark.full
def test_activation_checkpointing_with_unequal_token_counts():
    run_ranks(2, _checkpointing_changes_no_bit)


def _tensor_parallel(rank, world, layouts):
    start()
    data_rank, tp_rank = divmod(rank, 2)
    whole, sharded = SwiGlu(HIDDEN, WIDTH, None, 1), SwiGlu(HIDDEN, WIDTH, None, 2)
    # Two ranks cannot share seven tokens evenly.
    steps = [[batch(step, r, 7) for r in range(world // 2)] for step in range(2)]
    expected, _ = one_process(whole_model(expert=whole), steps)
    grid = Grid(2)
    for (ep, expert_tp), stage in itertools.product(layouts, (0, 2)):
        forget_groups()
        groups.mpu = grid
        options = {"enable_expert_tensor_parallelism": expert_tp is not None, "tp_rank": tp_rank}
        model = Net(ep, sharded if expert_tp == 2 else whole, moe=MoE, **options)
        before = model.weights()
        train(make_engine(model, stage, mpu=grid), [batches[data_rank] for batches in steps])
        actual = updates(model, before)
        wanted = {name: expected[name] for name in actual}
        for name in actual:
            if expert_tp == 2 and "experts" in name:
                linear = sharded.get_submodule(name.split(".")[-2])
                linear.load_shard(expected[name], tp_rank)
                wanted[name] = linear.weight.detach().clone()
        assert_same_updates(actual, wanted, f"ep {ep}, expert tp {expert_tp}, ZeRO {stage}")

    model = Net(1, sharded, moe=MoE, enable_expert_tensor_parallelism=True)
    forget_groups()
    with pytest.raises(ValueError, match="mpu that the expert is sharded over"):
        make_engine(model)


@pytest.mark.full
def test_tensor_parallel_groups_with_whole_and_sharded_experts():
    run_ranks(2, _tensor_parallel, 2, [(1, None), (2, None), (1, 1), (1, 2)])


@pytest.mark.full
def test_tensor_parallel_groups_on_four_ranks():
    run_ranks(4, _tensor_parallel, 4, [(2, None), (4, None), (2, 1), (2, 2), (1, 2)])


def _skips_a_layer(rank):
    start()
    for model in (Net(2, moe=MoE), replace_moe(Net(2))):
        make_engine(model, 2)
        assert_a_skipped_layer_is_noticed(rank, model.layers, batch(0, rank))


def test_a_rank_that_skips_a_layer_stops_every_rank():
    run_ranks(2, _skips_a_layer)
