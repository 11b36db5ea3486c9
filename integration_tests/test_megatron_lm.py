"""Megatron-LM's own command line, training loop and checkpoints, with `--spec` as the change."""

import sys
from contextlib import suppress
from functools import partial
from unittest.mock import DEFAULT, patch

import pytest

from tileweave_testing.megatron_cases import run_ranks

JOB = """
    --transformer-impl local --num-layers 2 --hidden-size 32 --num-attention-heads 4
    --ffn-hidden-size 48 --normalization RMSNorm --swiglu --disable-bias-linear
    --num-experts 4 --moe-ffn-hidden-size 16 --moe-router-topk 2 --moe-aux-loss-coeff 0.1
    --moe-token-dispatcher-type alltoall --position-embedding-type rope --init-method-std 0.2
    --seq-length 8 --max-position-embeddings 8 --micro-batch-size 2 --global-batch-size 4
    --tokenizer-type NullTokenizer --vocab-size 127 --dataloader-type external --num-workers 0
    --lr 0.3 --adam-eps 1 --lr-decay-style constant --train-iters 4 --eval-iters 0
    --eval-interval 100 --use-distributed-optimizer --distributed-backend gloo
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
    --no-persist-layer-norm --no-one-logger
"""
SPEC = "--spec tileweave_megatron.specs gpt"
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"


def pretrain(rank, flags):
    """Returns the loss of each microbatch, and the classes of the rank's experts."""
    import torch
    from megatron.core.enums import ModelType
    from megatron.core.transformer import multi_token_prediction
    from megatron.training import argument_utils, arguments, global_vars, initialize, training

    from tileweave_megatron import cpu
    from tileweave_recipes.trainers.megatron.checkpoint import separate_adam_steps, start_adam_state

    losses, experts = [], set()

    def forward(_, model):
        experts.update(type(m).__name__ for n, m in model.named_modules() if n.endswith(".experts"))
        tokens = torch.arange(18).view(2, 9) * (3 + rank) % 127
        inputs, labels = tokens[:, :-1], tokens[:, 1:].contiguous()
        positions, mask = torch.arange(8).expand(2, 8), torch.ones(2, 8)
        return model(inputs, positions, None, labels=labels, loss_mask=mask), loss

    def loss(token_losses):
        losses.append(token_losses.mean().item())
        return token_losses.mean(), {"lm loss": token_losses.mean().detach().view(1)}

    cpu.enable(force=True)
    sys.argv = ["pretrain", *JOB.split(), *flags.split()]
    args = arguments.parse_and_validate_args()
    job = argument_utils.pretrain_cfg_container_from_args(args)
    global_vars.set_run_config(job)

    def load_checkpoint(model, optimizer, *args, load=training.load_checkpoint, **keywords):
        """Without Transformer Engine or Apex, stock Megatron needs these repairs too."""
        start_adam_state(optimizer)
        result = load(model, optimizer, *args, **keywords)
        separate_adam_steps(optimizer)
        return result

    start = partial(initialize.initialize_megatron, allow_no_cuda=True)
    gpu_only = ("set_jit_fusion_options", "warmup_training_kernels", "report_memory")
    with (
        suppress(SystemExit),  # As --exit-interval ends a job.
        patch.object(torch.cuda, "device_count", return_value=1),
        # Without Transformer Engine, this check of Megatron's raises.
        patch.object(
            multi_token_prediction, "is_inference_column_parallel_linear", lambda _: False
        ),
        patch.object(training, "load_checkpoint", load_checkpoint),
        patch.object(initialize, "_compile_dependencies"),
        patch.multiple(training, initialize_megatron=start, **dict.fromkeys(gpu_only, DEFAULT)),
    ):
        training.pretrain(job, no_data, ModelType.encoder_or_decoder, forward)
    return losses, experts


def no_data(*_, **__):
    return iter([None] * 100), None, None


def run(*flags, num_ranks=1):
    return run_ranks(num_ranks, pretrain, " ".join(map(str, flags)))[0]


def test_a_job_resumes_with_the_spec_and_goes_back(tmp_path):
    first, second = tmp_path / "stock", tmp_path / "tileweave"
    job = partial(run, RESHARDABLE, "--expert-model-parallel-size 2", num_ranks=2)
    job("--save", first, "--save-interval 1 --exit-interval 1")

    expected, experts = job("--load", first)
    assert experts == {"SequentialMLP"}
    resumed, experts = job(SPEC, "--load", first, "--save", second, "--save-interval 1")
    assert experts == {"RoutedExperts"}
    assert len(resumed) == 3
    assert resumed == pytest.approx(expected, rel=1e-5)

    returned, _ = job("--load", second, "--ckpt-step 3")
    assert returned == pytest.approx(expected[-1:], rel=1e-5)


def test_optimizer_state_in_memory_order_is_refused_and_its_weights_load(tmp_path):
    expected, _ = run("--save", tmp_path, "--save-interval 3")
    with pytest.raises(AssertionError, match="'dp_reshardable' stores optimizer state in memory"):
        run(SPEC, "--load", tmp_path, "--ckpt-step 3")
    losses, _ = run(SPEC, "--load", tmp_path, "--ckpt-step 3 --no-load-optim")
    assert losses == pytest.approx(expected[-2:], rel=1e-5)


def test_a_job_that_would_save_such_state_does_not_start(tmp_path):
    with pytest.raises(AssertionError, match=f"--save: .* add {RESHARDABLE}"):
        run(SPEC, "--save", tmp_path, "--save-interval 1")


def test_a_stage_that_holds_only_a_prediction_layer_is_swapped():
    flags = """--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Ett|mL
        --mtp-num-layers 1 --untie-embeddings-and-output-weights"""
    _, (expected, _) = run_ranks(2, pretrain, flags)
    (_, first), (losses, last) = run_ranks(2, pretrain, f"{SPEC} {flags}")
    assert first == last == {"RoutedExperts"}
    assert len(losses) == 8
    assert losses == pytest.approx(expected, rel=1e-5)


def test_the_spec_follows_the_flags_for_mhc_and_dense_layers():
    losses, _ = run(SPEC, "--enable-mhc-connections --moe-layer-freq [1,0]")
    assert losses[-1] < losses[0] - 0.5
