"""The "tileweave" implementation of transformers' expert parallelism."""

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.expert_parallel import AllToAllEP, EPImplementationInterface

from tileweave_adapters.report import warn_once
from tileweave_transformers import experts


class MegaMoeEP(AllToAllEP):
    def __init__(self, module: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(module, ep_mesh, tp_mesh)
        self.experts = module

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routes, mesh = (hidden_states, top_k_index, top_k_weights), self.tp_mesh
        normalises = getattr(self.experts, "has_post_expert_norm", False)
        reason = "the experts normalise their outputs" if normalises else None
        if reason := reason or experts.why_stock(self.experts):
            warn_once(reason, "their tokens travel by transformers' all_to_all")
            return super().__call__(*routes)
        if mesh.size() == 1:
            return experts.run(self.experts, *routes, self.ep_mesh.get_group())
        # The ranks of a tensor-parallel group hold the same tokens, so each sends a share.
        x, ids, weights = (
            DTensor.from_local(t, mesh, [Replicate()]).redistribute(mesh, [Shard(0)]).to_local()
            for t in routes
        )
        share = experts.run(self.experts, x, ids, weights, self.ep_mesh.get_group())
        shape, stride = hidden_states.shape, (hidden_states.shape[1], 1)
        return DTensor.from_local(share, mesh, [Shard(0)], shape=shape, stride=stride).full_tensor()


EPImplementationInterface.register(experts.NAME, MegaMoeEP)
