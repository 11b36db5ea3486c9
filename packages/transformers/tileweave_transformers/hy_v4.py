"""The hyper-connections of HY-V4 and its VL model: the classic boundary, less the residual mix."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.models.hy_v4 import modeling_hy_v4 as hy
from transformers.models.hy_v4_vl import modeling_hy_v4_vl as hy_vl

from tileweave_transformers.hyper_connections import DecoderLayer, HyperConnection


class _Unmixed(HyperConnection):
    """The residual mix's part of the mapping is zeros, and its result is dropped."""

    def mapping(self, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        padding = (len(bias) // 2) ** 2
        return F.pad(phi, (0, 0, 0, padding)), F.pad(alpha, (0, 1)), F.pad(bias, (0, padding))

    def mixes(self: Any, post_mix: Tensor, residual_mix: Tensor) -> tuple[Tensor, ...]:
        return (self.hc_post_magnitude / 2 * post_mix + self.hc_eps,)


class HYV4HyperConnection(_Unmixed, hy.HYV4HyperConnection):
    norm_kind = hy.HYV4UnweightedRMSNorm


class HYV4DecoderLayer(DecoderLayer, hy.HYV4DecoderLayer):
    connection_kind, norm_kind = HYV4HyperConnection, hy.HYV4RMSNorm


class HYV4VLHyperConnection(_Unmixed, hy_vl.HYV4VLHyperConnection):
    norm_kind = hy_vl.HYV4VLUnweightedRMSNorm


class HYV4VLDecoderLayer(DecoderLayer, hy_vl.HYV4VLDecoderLayer):
    connection_kind, norm_kind = HYV4VLHyperConnection, hy_vl.HYV4VLRMSNorm
