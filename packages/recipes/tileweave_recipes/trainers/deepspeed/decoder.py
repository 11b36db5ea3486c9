"""The decoder that `ModelConfig` describes, with mHC or plain residual connections."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import tileweave
from tileweave_kernels.reference.mhc import mhc_reference, post_mix_reference
from tileweave_recipes.config import Config
from tileweave_recipes.trainers.deepspeed.attention import build_attention
from tileweave_recipes.trainers.deepspeed.checkpoint import plain_name
from tileweave_recipes.trainers.deepspeed.feed_forward import DenseBlock, build_feed_forward
from tileweave_recipes.trainers.deepspeed.layers import Linear, seeded_weight


class PlainMhc(tileweave.MegaMhc):
    """The baseline, since DeepSpeed has no mHC: the same parameters, through autograd."""

    def __init__(self, hidden_size: int, num_streams: int, **maths: Any) -> None:
        super().__init__(hidden_size, num_streams, **maths)
        self.maths = maths

    def forward(self, *state: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        inputs: Any = (*state, self.phi, self.alpha, self.bias, self.norm_weight)
        return mhc_reference(*inputs, **self.maths)

    def close(self, *state: Any) -> Tensor:  # type: ignore[override]
        output, residual, pre_mix, post_mix, residual_mix = state
        streams = post_mix_reference(output, residual, post_mix, residual_mix).float()
        summed = streams.mean(-2) if pre_mix is None else (pre_mix[..., None] * streams).sum(-2)
        return summed.to(residual.dtype)


class PlainResidual(nn.RMSNorm):
    """A pre-norm residual connection, called as `MegaMhc` is."""

    def open(self, embedding: Tensor, shifted: bool) -> tuple[Any, ...]:
        return None, embedding, None, None, None

    def forward(self, *state: Any) -> tuple[Any, ...]:  # type: ignore[override]
        residual = self.close(*state)
        return residual, None, None, None, super().forward(residual)

    def close(self, output: Tensor | None, residual: Tensor, *mixes: None) -> Tensor:
        return residual if output is None else residual + output


def _boundary(config: Config) -> tileweave.MegaMhc | PlainResidual:
    model = config.model
    if model.mhc == "none":
        return PlainResidual(model.hidden_size, model.norm_eps)
    maths: dict[str, Any] = {"norm_eps": model.norm_eps, "num_iters": model.sinkhorn_iters}
    if config.kernels.stock:
        return PlainMhc(model.hidden_size, model.num_streams, **maths)
    backend = config.kernels.backend
    return tileweave.MegaMhc(model.hidden_size, model.num_streams, backend=backend, **maths)


class Layer(nn.Module):
    """Takes and returns the five arguments of a boundary, so its last output is not yet added."""

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.is_shifted = config.model.mhc == "shifted"
        self.attention_boundary = _boundary(config)
        self.attention = build_attention(config.model, config.layout.tp)
        self.ffn_boundary = _boundary(config)
        self.ffn = build_feed_forward(config, index)

    def forward(self, lengths: Tensor | None, *state: Any) -> tuple[Any, ...]:
        *streams, x = self._cross(self.attention_boundary, *state)
        *streams, x = self._cross(self.ffn_boundary, self.attention(x, lengths), *streams)
        output, balancing_loss, counts = self.ffn(x)
        return output, *streams, balancing_loss, counts

    def _cross(self, boundary: nn.Module, *state: Any) -> tuple[Any, ...]:
        residual, pre_mix, *rest = boundary(*state)
        return residual, pre_mix if self.is_shifted else None, *rest


class Decoder(nn.Module):
    """Maps tokens [B, S] to logits, summed balancing loss and route counts [layers, experts]."""

    def __init__(
        self, config: Config, data_rank: int, tp_rank: int, saved: Mapping[str, Tensor] | None
    ) -> None:
        super().__init__()
        model = self.model = config.model
        self.recompute = config.train.recompute
        self.embedding = nn.Embedding(model.vocab_size, model.hidden_size)
        self.layers: Any = nn.ModuleList(Layer(config, i) for i in range(model.num_layers))
        self.norm = nn.RMSNorm(model.hidden_size, model.norm_eps)
        self.head = Linear(model.hidden_size, model.vocab_size)
        self._load_weights(saved, config.train.seed, data_rank, tp_rank)
        if model.tie_embeddings:
            self.head.weight = self.embedding.weight  # type: ignore[assignment]

    def _load_weights(
        self, saved: Mapping[str, Tensor] | None, seed: int, data_rank: int, tp_rank: int
    ) -> None:
        def draw(prefix: str, name: str, *shape: int) -> Tensor:
            if saved:
                return saved[f"{prefix}.{name}"]
            return seeded_weight(f"{prefix}.{name}", seed, self.model.init_std, *shape)

        for name, module in self.named_modules():
            if isinstance(module, Linear) and ".routed." not in name:
                module.load_shard(draw(name, "weight", *module.whole_shape), tp_rank)
            elif isinstance(module, nn.Embedding):
                module.weight.data.copy_(draw(name, "weight", *module.weight.shape))
            elif isinstance(module, tileweave.MegaMhc):
                module.phi.data.copy_(draw(name, "phi", *module.phi.shape))
            elif isinstance(module, Layer) and not isinstance(module.ffn, DenseBlock):
                module.ffn.load_routed(partial(draw, name), data_rank, tp_rank)
        for name, tensor in self.state_dict().items():
            if saved and tensor.ndim == 1:
                tensor.copy_(saved[plain_name(name)])

    def forward(
        self, tokens: Tensor, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        opening = self.layers[0].attention_boundary
        state = opening.open(self.embedding(tokens), self.model.mhc == "shifted")
        losses, loads = [], []
        for layer in self.layers:
            run = partial(checkpoint, layer, use_reentrant=False) if self.recompute else layer
            *state, balancing_loss, counts = run(lengths, *state)
            losses.append(balancing_loss)
            loads.append(counts)
        logits = self.head(self.norm(opening.close(*state)))
        return logits, torch.stack(losses).sum(), torch.stack(loads)
