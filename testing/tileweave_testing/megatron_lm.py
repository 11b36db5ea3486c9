"""Runs Megatron-LM's own command line and training loop on a small model."""

import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from unittest.mock import DEFAULT, patch

import torch
import torch.distributed as dist

from tileweave_testing.adapters import watch_calls, watch_log
from tileweave_testing.megatron_cases import run_ranks
from tileweave_testing.ranks import PRELOAD

if "megatron.training.training" in PRELOAD:  # Importing these is half of a small job's time.
    PRELOAD.extend(["megatron.core.tokenizers.text", "tileweave_megatron.specs"])

SPEC = "--spec tileweave_megatron.specs gpt"
_JOB = """
    --num-layers 2 --num-attention-heads 4 --normalization RMSNorm --swiglu --disable-bias-linear
    --position-embedding-type rope --micro-batch-size 2 --global-batch-size 4
    --tokenizer-type NullTokenizer --vocab-size 127 --dataloader-type external --num-workers 0
    --lr 0.3 --adam-eps 1 --lr-decay-style constant --train-iters 4 --eval-iters 0
    --eval-interval 100 --no-one-logger
"""
_EXPERTS = """
    --num-experts 4 --moe-router-topk 2 --moe-aux-loss-coeff 0.1
    --moe-token-dispatcher-type alltoall
"""
_ON = {
    "cpu": """
        --transformer-impl local --hidden-size 32 --ffn-hidden-size 48 --init-method-std 0.2
        --seq-length 8 --max-position-embeddings 8 --distributed-backend gloo
        --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
        --no-persist-layer-norm
    """,
    "cuda": """
        --hidden-size 512 --ffn-hidden-size 256 --seq-length 256 --max-position-embeddings 256
        --bf16 --moe-router-dtype fp32 --hidden-dropout 0 --attention-dropout 0 --train-iters 8
    """,
}


def command_line(flags, device="cpu", has_experts=True):
    return ["pretrain", *f"{_JOB} {_EXPERTS * has_experts} {_ON[device]} {flags}".split()]


def pretrain(*flags, num_ranks=1, device="cpu", has_experts=True, provider=None):
    """For each rank: its microbatches' losses, its experts' classes, our ops and our log."""
    argv = command_line(" ".join(map(str, flags)), device, has_experts)
    with tempfile.TemporaryDirectory() as folder:
        return run_ranks(num_ranks, _pretrain, argv, device, provider, folder, timeout=540)


def _pretrain(rank, argv, device, provider, folder):
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, global_vars, training

    losses, experts = [], set()

    def forward(_, model, return_schedule_plan=False):
        experts.update(type(m).__name__ for n, m in model.named_modules() if n.endswith(".experts"))
        length = args.seq_length // args.context_parallel_size
        tokens = torch.arange(2 * length + 2, device=device).view(2, -1) * (3 + rank) % 127
        inputs, labels = tokens[:, :-1], tokens[:, 1:].contiguous()
        positions = torch.arange(length, device=device).expand(2, -1)
        run = model.build_schedule_plan if return_schedule_plan else model
        mask = torch.ones(2, length, device=device)
        return run(inputs, positions, None, labels=labels, loss_mask=mask), loss

    def loss(token_losses):
        losses.append(token_losses.mean().detach().clone())
        return token_losses.mean(), {"lm loss": token_losses.mean().detach().view(1)}

    sys.argv = argv
    with ExitStack() as stack, watch_calls() as calls, watch_log() as log:
        if device == "cpu":
            _stand_in_for_a_gpu(stack)
        else:
            size = dist.get_world_size()
            dist.destroy_process_group()
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", f"file://{folder}/gpus", rank=rank, world_size=size)
        args = arguments.parse_and_validate_args()
        job = argument_utils.pretrain_cfg_container_from_args(args)
        global_vars.set_run_config(job)
        with suppress(SystemExit):  # As --exit-interval ends a job.
            training.pretrain(job, _no_data, ModelType.encoder_or_decoder, forward, provider)
    return [value.item() for value in losses], experts, set(calls), log


def own_model(swapped, config, pg_collection, **_):
    """A script's own `provider`, with the one line changed. Only such a job can upcycle."""
    from megatron.core.models.gpt import GPTModel

    from tileweave_megatron import with_tileweave
    from tileweave_testing.megatron_specs import SPECS

    spec = SPECS["megatron" if config.num_moe_experts else "layer"](config)
    spec = with_tileweave(spec, config) if swapped else spec
    return GPTModel(
        config, spec, 128, 8, position_embedding_type="rope", pg_collection=pg_collection
    )


def _no_data(*_, **__):
    return iter([None] * 100), None, None


def _stand_in_for_a_gpu(stack):
    from megatron.training import activation_logging, arguments, initialize, training

    from tileweave_megatron import cpu
    from tileweave_recipes.trainers.megatron.checkpoint import separate_adam_steps, start_adam_state
    from tileweave_testing.megatron_stand_ins import fsdp_on_cpu

    def load_checkpoint(model, optimizer, *args, load=training.load_checkpoint, **keywords):
        """Without Transformer Engine or Apex, stock Megatron needs these repairs too."""
        if optimizer is None:
            return load(model, optimizer, *args, **keywords)
        start_adam_state(optimizer)
        result = load(model, optimizer, *args, **keywords)
        separate_adam_steps(optimizer)
        return result

    cpu.enable(force=True)
    start = partial(initialize.initialize_megatron, allow_no_cuda=True)
    gpu_only = ("set_jit_fusion_options", "warmup_training_kernels", "report_memory")
    for stand_in in (
        fsdp_on_cpu(),
        patch.object(torch.cuda, "device_count", return_value=1),
        patch.object(arguments, "get_device_arch_version", return_value=10),
        # Without Transformer Engine, the rest of these are None.
        patch.object(activation_logging, "LINEAR_TYPES", activation_logging.LINEAR_TYPES[:5]),
        patch.object(training, "load_checkpoint", load_checkpoint),
        patch.object(initialize, "_compile_dependencies"),
        patch.multiple(training, initialize_megatron=start, **dict.fromkeys(gpu_only, DEFAULT)),
    ):
        stack.enter_context(stand_in)
