"""Refuses the choices of a training job, outside its model, that Tileweave's layers would break."""

import sys
from typing import Any

_BY_PARAMETER = ("fully_reshardable", "fully_sharded_model_space")


def _global(name: str) -> Any:
    """A setting of Megatron-LM's training loop, or None under any other."""
    return getattr(sys.modules.get("megatron.training.global_vars"), name, None)


def _training_job() -> Any:
    job = _global("_GLOBAL_RUN_CONFIG")
    return job if hasattr(job, "optimizer") else None


def job_problems(has_experts: bool) -> list[str]:
    if (job := _training_job()) is None:
        return []
    problems = [
        f"--{flag.replace('_', '-')}: use Megatron's distributed optimizer in its place"
        for flag in ("use_megatron_fsdp", "use_torch_fsdp2")
        if getattr(job.ddp, flag, False) or getattr(job.dist, flag, False)
    ]
    if not has_experts:
        return problems
    optimizer, saving = job.optimizer, job.checkpoint
    if optimizer.optimizer not in ("adam", "sgd"):
        problems.append(
            f"--optimizer {optimizer.optimizer}: it may treat a stack of expert matrices unlike "
            "separate ones; use adam or sgd"
        )
    if getattr(_global("_GLOBAL_ARGS"), "moe_use_upcycling", False):
        problems.append("--moe-use-upcycling: upcycle with the stock spec, then load the result")
    saves_shards = saving.save and saving.save_optim and optimizer.use_distributed_optimizer
    if saving.save and saving.ckpt_format != "torch_dist":
        problems.append(f"--ckpt-format {saving.ckpt_format}: use torch_dist")
    elif saves_shards and not saving.dist_ckpt_optim_fully_reshardable:
        problems.append(
            "--save: the default optimizer format depends on how experts lie in memory; "
            "add --dist-ckpt-optim-fully-reshardable"
        )
    return problems


def check_no_matrix_optimizer(stack: Any) -> None:
    """For other training loops. Megatron tags expert weights when it builds Muon or its kin."""
    if getattr(stack, "expert_tp", False):
        raise ValueError(
            "Megatron's Muon and other matrix optimizers would pass over Tileweave's stacked "
            "expert weights; use optimizer='adam' or 'sgd', or keep the stock spec"
        )


def check_optimizer_format(sharding_type: str | None) -> None:
    """Megatron's other formats are images of its flat buffers, where stacking reorders experts.

    The sizes still agree, so such a load would succeed and scramble the weights.
    """
    if sharding_type is None or sharding_type in _BY_PARAMETER:
        return
    # A job that would save such state was refused at construction.
    if (job := _training_job()) is not None and not _resumes_optimizer(job):
        return
    raise ValueError(
        f"distrib_optim_sharding_type={sharding_type!r} stores optimizer state in memory order, "
        "which differs between Megatron's experts and Tileweave's. Save once from the stock job "
        "with 'fully_reshardable' (--dist-ckpt-optim-fully-reshardable) and keep that format, or "
        "load only the weights (--no-load-optim)"
    )


def _resumes_optimizer(job: Any) -> bool:
    from megatron.training.checkpointing import checkpoint_exists

    loading = job.checkpoint
    return loading.load_optim and not loading.finetune and checkpoint_exists(loading.load)
