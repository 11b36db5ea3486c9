"""GLM-5-Next's hyper-connections, which are the classic boundary."""

from typing import Any

from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as stock

from tileweave_transformers.hyper_connections import DecoderLayer, HyperConnection

_FOR_FULL_ATTENTION = ("position_ids", "use_cache", "position_embeddings", "prev_topk_indices")


class Glm5NextTextHyperConnection(HyperConnection, stock.Glm5NextTextHyperConnection):
    norm_kind = stock.Glm5NextTextUnweightedRMSNorm


class Glm5NextTextDecoderLayer(DecoderLayer, stock.Glm5NextTextDecoderLayer):
    connection_kind, norm_kind = Glm5NextTextHyperConnection, stock.Glm5NextTextRMSNorm

    def attend(self, x: Tensor, keywords: dict[str, Any]) -> tuple[Any, ...]:
        if self.block_type != "linear_attention":
            return super().attend(x, keywords)
        keywords = {name: v for name, v in keywords.items() if name not in _FOR_FULL_ATTENTION}
        return self.self_attn(hidden_states=x, **keywords), None  # type: ignore[operator]
