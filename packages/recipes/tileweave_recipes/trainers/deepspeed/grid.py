"""The process groups that DeepSpeed asks its `mpu` for."""

import torch.distributed as dist
from deepspeed.utils import groups


class Grid:
    """Neighbouring ranks form a tensor-parallel group. DeepSpeed derives the expert groups."""

    def __init__(self, tp: int) -> None:
        ranks = range(dist.get_world_size())
        self._tensor_group, _ = dist.new_subgroups(tp)
        self._data_group, _ = dist.new_subgroups_by_enumeration(
            [list(ranks[start::tp]) for start in range(tp)]
        )

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self._tensor_group

    def get_model_parallel_rank(self) -> int:
        return self._tensor_group.rank()

    def get_model_parallel_world_size(self) -> int:
        return self._tensor_group.size()

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self._data_group

    def get_data_parallel_rank(self) -> int:
        return self._data_group.rank()

    def get_data_parallel_world_size(self) -> int:
        return self._data_group.size()

    def close(self) -> None:
        _destroy([self._tensor_group, self._data_group])


def forget_groups() -> None:
    """DeepSpeed keeps its groups in globals, by expert-parallel size alone."""
    _destroy(
        [
            groups._WORLD_GROUP,
            *groups._EXPERT_PARALLEL_GROUP.values(),
            *groups._EXPERT_DATA_PARALLEL_GROUP.values(),
        ]
    )
    groups.mpu = groups._WORLD_GROUP = None
    groups.expert_tensor_parallel_world_size = 1
    for name, table in vars(groups).items():
        if name.startswith("_EXPERT_") and isinstance(table, dict):
            table.clear()


def _destroy(process_groups: list[dist.ProcessGroup]) -> None:
    for group in dict.fromkeys(process_groups):
        if group not in (None, dist.group.WORLD):
            dist.destroy_process_group(group)
