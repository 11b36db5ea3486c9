"""The choices of a Megatron-LM job, outside its model, that bear on the experts."""

import sys
from typing import Any


def _global(name: str) -> Any:
    """A setting of Megatron-LM's training loop, or None under any other."""
    return getattr(sys.modules.get("megatron.training.global_vars"), name, None)


def _training_job() -> Any:
    job = _global("_GLOBAL_RUN_CONFIG")
    return job if hasattr(job, "optimizer") else None


def is_upcycling() -> bool:
    return getattr(_global("_GLOBAL_ARGS"), "moe_use_upcycling", False)


def flags_that_call_experts() -> list[str]:
    """Each with the reason why it needs the experts' stock call."""
    if (job := _training_job()) is None:
        return []
    fsdp = [
        f"--{flag.replace('_', '-')}: it gathers the experts around their stock call"
        for flag in ("use_megatron_fsdp", "use_torch_fsdp2")
        if getattr(job.ddp, flag, False) or getattr(job.dist, flag, False)
    ]
    return fsdp + [
        f"--save-{what.replace('_', '-')}-interval: it hooks the experts' linear layers"
        for what in ("activations", "dgrads", "tokens_per_expert")
        if getattr(job.checkpoint, f"save_{what}_interval")
    ]


def why_not_stacked() -> str | None:
    """What in the job needs a parameter for each expert's matrix, as stock has."""
    if (job := _training_job()) is None:
        return None
    optimizer, files = job.optimizer, job.checkpoint
    if optimizer.optimizer not in ("adam", "sgd"):
        return f"--optimizer {optimizer.optimizer} takes matrices one by one"
    if is_upcycling():
        return "--moe-use-upcycling fills Megatron's own experts"
    if files.save and files.ckpt_format != "torch_dist":
        return f"--ckpt-format {files.ckpt_format} lists the parameters"
    keeps_state = (files.save and files.save_optim) or (files.load and files.load_optim)
    if (
        keeps_state
        and optimizer.use_distributed_optimizer
        and not files.dist_ckpt_optim_fully_reshardable
    ):
        return "the dp_reshardable optimizer format follows the parameters' order in memory"
    return None


def resumes_optimizer() -> bool | None:
    """None under another training loop."""
    if (job := _training_job()) is None:
        return None
    from megatron.training.checkpointing import checkpoint_exists

    files = job.checkpoint
    return files.load_optim and not files.finetune and checkpoint_exists(files.load)
