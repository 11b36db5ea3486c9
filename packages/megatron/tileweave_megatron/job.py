"""Refuses the choices of a training job, outside its model, that Tileweave's layers would break."""

import sys
from typing import Any

_BY_PARAMETER = ("fully_reshardable", "fully_sharded_model_space")


def _job_arguments() -> Any:
    """Megatron-LM's parsed command line, or None under any other training loop."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


def job_problems(has_experts: bool) -> list[str]:
    args = _job_arguments()
    if args is None:
        return []
    problems = [
        f"--{flag.replace('_', '-')}: use Megatron's distributed optimizer in its place"
        for flag in ("use_megatron_fsdp", "use_torch_fsdp2")
        if getattr(args, flag, False)
    ]
    if not has_experts:
        return problems
    if args.optimizer not in ("adam", "sgd"):
        problems.append(
            f"--optimizer {args.optimizer}: it may treat a stack of expert matrices unlike "
            "separate ones; use adam or sgd"
        )
    if args.save and args.ckpt_format != "torch_dist":
        problems.append(f"--ckpt-format {args.ckpt_format}: use torch_dist")
    elif (
        args.save and args.use_distributed_optimizer and not args.dist_ckpt_optim_fully_reshardable
    ):
        problems.append(
            "--save: the default optimizer format depends on how experts lie in memory; "
            "add --dist-ckpt-optim-fully-reshardable"
        )
    return problems


def check_optimizer_format(sharding_type: str | None) -> None:
    """Megatron's other formats are images of its flat buffers, where stacking reorders experts.

    The sizes still agree, so such a load would succeed and scramble the weights.
    """
    if sharding_type is None or sharding_type in _BY_PARAMETER:
        return
    args = _job_arguments()
    if args is not None:
        loads_it = args.load and not (args.no_load_optim or args.finetune)
        if not loads_it:  # A job that would save it was refused at construction.
            return
    raise ValueError(
        f"distrib_optim_sharding_type={sharding_type!r} stores optimizer state in memory order, "
        "which differs between Megatron's experts and Tileweave's. Save once from the stock job "
        "with 'fully_reshardable' (--dist-ckpt-optim-fully-reshardable) and keep that format, or "
        "load only the weights (--no-load-optim)"
    )
