"""Hyper-connections and their norms as `mega_mhc` calls: what the models' classes share.

Those classes keep transformers' names, because device maps and FSDP policies look layers up by
name. Each also answers the stock call, so that it works beside any part that is wrapped or left
stock. Streams are [B, S, n, H].
"""

import inspect
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

import tileweave
from tileweave_adapters.modules import in_order_of_use, swap_class, why_not_plain
from tileweave_adapters.report import Report, warn_once

_NORMS = {"attn_hc": "input_layernorm", "ffn_hc": "post_attention_layernorm"}


class Write(NamedTuple):
    """A sublayer's output, and the mixes that will put it into the streams."""

    output: Tensor
    post_mix: Tensor
    residual_mix: Tensor | None = None
    """None where the streams do not mix."""

    def arguments(self) -> tuple[Tensor, Tensor, Tensor]:
        mix, (*leading, n) = self.residual_mix, self.post_mix.shape
        if mix is None:
            mix = torch.eye(n, dtype=torch.float32, device=self.output.device).expand(
                *leading, n, n
            )
        return self.output, self.post_mix.float(), mix.float()


class HyperConnection(nn.Module):
    """Reads its weights inside its own call, which is where ZeRO-3 and device maps load them."""

    norm_kind: ClassVar[type]
    backend = "auto"

    def forward(
        self: Any,
        hidden_streams: Tensor,
        write: Write | None = None,
        norm: Any = None,
        fused: bool = False,
    ) -> tuple[Tensor, ...]:
        """If `fused`, it does any `write` first, and returns the streams before the rest."""
        if not fused and (reason := self.why_not_fused()):
            warn_once(reason)
            return super().forward(hidden_streams)
        output, post_mix, residual_mix = write.arguments() if write else (None, None, None)
        phi, bias, alpha = (w.float() for w in in_order_of_use(self.fn, self.base, self.scale))
        phi, alpha, bias = self.mapping(phi, alpha, bias)
        streams, _, post_mix, residual_mix, x = tileweave.mega_mhc(
            output,
            hidden_streams,
            None,
            post_mix,
            residual_mix,
            phi,
            alpha,
            bias,
            None if norm is None else norm.weight,
            hc_eps=self.hc_eps,
            norm_eps=0.0 if norm is None else norm.variance_epsilon,
            projection_eps=self.input_norm.variance_epsilon,
            num_iters=getattr(self, "hc_sinkhorn_iters", 1),
            backend=self.backend,
        )
        results = *self.mixes(post_mix, residual_mix), x
        return (streams, *results) if fused else results

    def mapping(self, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The model's parameters as `mega_mhc` takes them."""
        return phi, alpha, bias

    def mixes(self, post_mix: Tensor, residual_mix: Tensor) -> tuple[Tensor, ...]:
        """Those of `mega_mhc`, as the stock call returns them."""
        return post_mix, residual_mix

    def why_not_fused(self: Any) -> str | None:
        return why_not_plain("input_norm", self.input_norm, self.norm_kind)


class DecoderLayer(nn.Module):
    """Takes and returns the streams, so hooks and checkpointing see no change."""

    connection_kind: ClassVar[type[HyperConnection]]
    norm_kind: ClassVar[type]
    inputs: ClassVar[list[str]]
    """What the stock layer takes after `hidden_states`."""
    backend = "auto"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # transformers adds checkpointing there.
        if DecoderLayer in cls.__bases__:
            stock: Any = cls.__bases__[-1]
            cls.inputs = [*inspect.signature(stock.forward).parameters][2:-1]

    def forward(self, hidden_states: Tensor, *inputs: Any, **keywords: Any) -> Any:
        keywords.update(zip(self.inputs, inputs, strict=False))
        for_mlp = (
            {"input_ids": keywords.pop("input_ids", None)} if "input_ids" in self.inputs else {}
        )
        streams, *mixes, x = self._read("attn_hc", hidden_states, None)
        x, *others = self.attend(x, keywords)
        streams, *mixes, x = self._read("ffn_hc", streams, Write(x.to(streams.dtype), *mixes))
        x = self.mlp(x, **for_mlp)  # type: ignore[operator]
        streams = self._write(streams, Write(x.to(streams.dtype), *mixes))
        return (streams, *others) if others else streams

    def attend(self: Any, x: Tensor, keywords: dict[str, Any]) -> tuple[Any, ...]:
        """The attention's output, and what the layer returns after the streams."""
        output, _, *others = self.self_attn(hidden_states=x, **keywords)
        return output, *others

    def why_called(self, name: str) -> tuple[str | None, str | None]:
        """Why a hyper-connection must get the stock call, and why its norm must be called."""
        connection, norm = getattr(self, name), getattr(self, _NORMS[name])
        return (
            why_not_plain(name, connection, self.connection_kind) or connection.why_not_fused(),
            why_not_plain(_NORMS[name], norm, self.norm_kind),
        )

    def _read(self, name: str, streams: Tensor, write: Write | None) -> tuple[Tensor, ...]:
        """Returns the streams after `write`, the next mixes, and the next sublayer's input."""
        connection, norm = getattr(self, name), getattr(self, _NORMS[name])
        connection_reason, norm_reason = self.why_called(name)
        if (reason := connection_reason or norm_reason) is None:
            return connection(streams, write, norm, fused=True)
        warn_once(reason)
        if connection_reason:
            streams = self._write(streams, write) if write else streams
            *mixes, x = connection(streams)
        else:
            streams, *mixes, x = connection(streams, write, fused=True)
        return streams, *mixes, norm(x)

    def _write(self, streams: Tensor, write: Write) -> Tensor:
        output, *mixes = write.arguments()
        return tileweave.mhc_post_mix(output, streams, *mixes, backend=self.backend)


def convert(model: nn.Module, backend: str, report: Report) -> None:
    """The last base of each of our classes is transformers'."""
    layers = DecoderLayer.__subclasses__()
    connections = [layer.connection_kind for layer in layers]
    for label, kinds in (("hyper-connection", connections), ("decoder layer", layers)):
        for name, module in model.named_modules():
            for ours in (kind for kind in kinds if isinstance(module, kind.__bases__[-1])):
                if reason := swap_class(f"the {label}", module, ours.__bases__[-1], ours):
                    report.leave(name, reason)
                else:
                    module.backend = backend
                    report.swapped[f"{label}s"] += 1
    known = tuple(kind.__bases__[-1] for kind in connections)
    for name, module in model.named_modules():
        kind = type(module).__name__
        is_named = kind.endswith("HyperConnection") or name.endswith("hyper_connection")
        if isinstance(module, DecoderLayer):
            for connection in _NORMS:
                for reason in filter(None, module.why_called(connection)):
                    report.leave(name, reason)
        elif is_named and not isinstance(module, known):
            report.leave(name, f"{kind} is no boundary that MegaMhc computes")
