"""Shows stacked expert weights to checkpoints as the separate matrices of Megatron's experts."""

from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor

from tileweave_megatron.run_config import resumes_optimizer

_LINEARS = {"gate_up_weight": "linear_fc1", "down_weight": "linear_fc2"}
_BY_PARAMETER = (None, "fully_reshardable", "fully_sharded_model_space")


class Offset(NamedTuple):
    axis: int
    piece: int
    num_pieces: int


Offsets = tuple[Offset, ...]


class _Names(NamedTuple):
    """Of one expert's linear layer, in a plain state dict."""

    weight: str
    extra_state: str


class _Piece(NamedTuple):
    key_suffix: str
    data: Tensor
    offset: Offset  # In the whole matrix.


class StackedExperts(MegatronModule):
    """`grouped_names` picks the names in a plain state dict: TEGroupedMLP's or SequentialMLP's."""

    gate_up_weight: Tensor  # [L, 2I, H], gate first
    down_weight: Tensor  # [L, H, I]

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        grouped_names: bool,
    ) -> None:
        super().__init__(config)
        self.num_local_experts = num_local_experts
        self.ep_group, self.tp_group, self.dp_group = groups.ep, groups.expt_tp, groups.expt_dp
        self.grouped_names = grouped_names

    def _stock_names(self, prefix: str, linear: str, grouped: bool) -> list[_Names]:
        experts = range(self.num_local_experts)
        if grouped:
            stem = prefix + linear
            return [_Names(f"{stem}.weight{e}", f"{stem}._extra_state") for e in experts]
        stems = (f"{prefix}local_experts.{e}.{linear}" for e in experts)
        return [_Names(f"{stem}.weight", f"{stem}._extra_state") for stem in stems]

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        for stack, linear in _LINEARS.items():
            weight = getattr(self, stack)
            for expert, names in enumerate(self._stock_names(prefix, linear, self.grouped_names)):
                destination[names.weight] = (weight if keep_vars else weight.detach())[expert]
                destination[names.extra_state] = None

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        for stack, linear in _LINEARS.items():
            for grouped in (False, True):
                experts = self._stock_names(prefix, linear, grouped)
                if all(names.weight in state_dict for names in experts):
                    matrices = [state_dict.pop(names.weight) for names in experts]
                    state_dict[prefix + stack] = torch.stack(matrices)
                # Extra state holds FP8 scales, which these experts have no use for.
                for names in experts:
                    state_dict.pop(names.extra_state, None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict | None = None
    ) -> dict:
        metadata = metadata or {}
        mark = _mark(metadata.get("distrib_optim_sharding_type"))
        one_key_each = metadata.get("singleton_local_shards", False)
        sharded = {}
        for stack, linear in _LINEARS.items():
            shards = _Shards(self, linear, tuple(sharded_offsets), one_key_each)
            key = f"{prefix}experts.{mark}{linear}.weight"
            # A factory, because the optimizer cuts its own state the way its parameter is cut.
            sharded[prefix + stack] = ShardedTensorFactory(
                key, getattr(self, stack), shards.split, shards.merge, (0, 0, self.dp_group.rank())
            )
            replica_id = (0, self.tp_group.rank(), self.dp_group.rank())
            for expert, names in enumerate(self._stock_names(prefix, linear, grouped=False)):
                stem, offsets = shards.locate(key, expert)
                sharded[names.extra_state] = make_sharded_object_for_checkpoint(
                    None, f"{stem}._extra_state", offsets, replica_id
                )
        return sharded


def _mark(sharding_type: str | None) -> str:
    """What sets the experts' keys apart from stock's, beside optimizer state in this format.

    Most formats are images of Megatron's flat buffers, where stacking reorders the experts. The
    sizes still agree, so under stock's keys a load either way would succeed and scramble them.
    """
    if sharding_type in _BY_PARAMETER or (resumes := resumes_optimizer()) is False:
        return ""
    if resumes:
        raise ValueError(
            f"the checkpoint's {sharding_type!r} optimizer state follows the order of Megatron's "
            "own experts in memory; leave --dist-ckpt-optim-fully-reshardable out or pass "
            "stack_experts=False, or load only the weights (--no-load-optim)"
        )
    return f"stacked_by_tileweave_for_{sharding_type}."


class _Shards:
    """Where the matrices of one stack lie in a distributed checkpoint."""

    def __init__(
        self, experts: StackedExperts, linear: str, offsets: Offsets, one_key_each: bool
    ) -> None:
        self.linear, self.offsets, self.one_key_each = linear, offsets, one_key_each
        self.num_local_experts = experts.num_local_experts
        self.first_expert = experts.ep_group.rank() * experts.num_local_experts
        self.num_experts = experts.ep_group.size() * experts.num_local_experts
        self.tp_rank, self.tp_size = experts.tp_group.rank(), experts.tp_group.size()

    def locate(self, key: str, local_expert: int) -> tuple[str, Offsets]:
        """The key of an expert's linear layer, and its place on that key's leading axes."""
        prefix = key.removesuffix(f"{self.linear}.weight")
        expert = self.first_expert + local_expert
        if self.one_key_each:
            return f"{prefix}{expert}.{self.linear}", self.offsets
        offset = Offset(len(self.offsets), expert, self.num_experts)
        return prefix + self.linear, (*self.offsets, offset)

    def _pieces(self, matrix: Tensor) -> list[_Piece]:
        """All gate rows precede all up rows."""
        rank, size = self.tp_rank, self.tp_size
        if self.linear == "linear_fc2":
            return [_Piece("", matrix, Offset(axis=1, piece=rank, num_pieces=size))]
        gate, up = matrix.chunk(2)
        rows = Offset(axis=0, piece=rank, num_pieces=size)
        if self.one_key_each:
            return [_Piece("_w", gate, rows), _Piece("_v", up, rows)]
        rows = rows._replace(num_pieces=2 * size)
        return [_Piece("", gate, rows), _Piece("", up, rows._replace(piece=size + rank))]

    def split(self, key: str, stack: Tensor, replica_id: Any, _: None) -> list[ShardedTensor]:
        shards = []
        for expert, matrix in enumerate(stack.detach()):
            stem, offsets = self.locate(key, expert)
            for suffix, data, offset in self._pieces(matrix):
                shard = ShardedTensor.from_rank_offsets(
                    f"{stem}.weight{suffix}",
                    data,
                    *offsets,
                    offset._replace(axis=len(offsets) + offset.axis),
                    replica_id=replica_id,
                    prepend_axis_num=len(offsets),
                )
                shards.append(shard)
        return shards

    def merge(self, pieces: list[Tensor]) -> Tensor:
        # On the host: a load holds the merged copies of every layer at once.
        rows = torch.cat([piece.cpu() for piece in pieces])
        return rows.unflatten(0, (self.num_local_experts, -1))
