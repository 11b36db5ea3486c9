"""Names the keyword that a checkpoint needs, where `auto` has not always chosen as it does now.

`dp_reshardable` optimizer state is an image of Megatron's buffers, so it loads only into experts
that lie in memory as those that saved it. Megatron's own error lists keys, and no layer of ours is
asked first, so the steps of its load that can fail for them are wrapped.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch.distributed.checkpoint import CheckpointException

_ADVICE = (
    "the checkpoint does not fit this model; Megatron's error is above. If an earlier release of "
    "Tileweave saved it with dp_reshardable optimizer state, build the experts as that did. Pass "
    "dispatch='tileweave' to with_tileweave if its keys have 'stacked_by_tileweave'. Otherwise, "
    "under fp8_param or fp4_param, pass experts='tileweave' (with --spec, gpt_tileweave_experts "
    "or hybrid_tileweave_experts)."
)


@cache
def explain_load_errors() -> None:
    for owner, name in (
        (serialization, "validate_integrity_and_strict_load"),
        (TorchDistLoadShardedStrategy, "load"),
        (serialization, "apply_factory_merges"),
    ):
        setattr(owner, name, _explained(getattr(owner, name)))


def _explained(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def run(*args: Any, **keywords: Any) -> Any:
        try:
            return step(*args, **keywords)
        except (Exception, CheckpointException) as error:
            if "mlp.experts" in str(error) or "optimizer.distributed" in str(error):
                raise ValueError(_ADVICE) from error
            raise

    return run
