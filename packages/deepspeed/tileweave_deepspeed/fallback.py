"""Lets the ranks of a layer choose together between MegaMoe and DeepSpeed's own forward.

They must choose alike: the two send different messages, and ZeRO 2 pairs gradients by the order in
which they arrive. A hook may be on one rank only, so they choose once, during set-up.
"""

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_tensor_model_parallel_group

from tileweave_deepspeed import tensor_parallel


def is_single_rank() -> bool:
    return not comm.is_initialized() or comm.get_world_size() == 1


def on_any_rank(reason: str | None, expert_group_name: str) -> str | None:
    """This rank's reason to leave a layer stock, or else word that another rank has one."""
    if is_single_rank():
        return reason
    found = torch.tensor([int(bool(reason))], device=get_accelerator().current_device_name())
    peers = [
        groups._get_expert_parallel_group(expert_group_name),
        groups._get_expert_data_parallel_group(expert_group_name),
    ]
    if tensor_parallel.group_size() > 1:
        peers.append(bwc_tensor_model_parallel_group(groups.mpu))
    for group in peers:
        comm.all_reduce(found, comm.ReduceOp.MAX, group)
    return reason or ("an expert is wrapped or hooked on another rank" if found else None)
