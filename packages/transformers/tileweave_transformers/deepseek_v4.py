"""DeepSeek-V4's hyper-connections and their norms as `mega_mhc` calls.

The classes keep transformers' names, because device maps and FSDP policies look layers up by name.
Each also answers the stock call, so that it works beside any part that is wrapped or left stock.
Streams are [B, S, n, H].
"""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4RMSNorm,
    DeepseekV4UnweightedRMSNorm,
)

import tileweave
from tileweave_adapters.modules import adopt, in_order_of_use, why_not_plain
from tileweave_adapters.report import Report, announce

_NORMS = {"attn_hc": "input_layernorm", "ffn_hc": "post_attention_layernorm"}
_STOCK_FORWARD = inspect.signature(stock.DeepseekV4DecoderLayer.forward)
# What the stock layer takes after `hidden_states` and `input_ids`. All of it is for attention.
_ATTENTION_INPUTS = tuple(
    name
    for name, parameter in _STOCK_FORWARD.parameters.items()
    if parameter.default is None and name != "input_ids"
)


class Write(NamedTuple):
    """A sublayer's output, and the mixes that will put it into the streams."""

    output: Tensor | None = None
    post_mix: Tensor | None = None
    residual_mix: Tensor | None = None


class DeepseekV4HyperConnection(stock.DeepseekV4HyperConnection):
    """Reads its weights inside its own call, which is where ZeRO-3 and device maps load them."""

    backend = "auto"

    def forward(
        self, hidden_streams: Tensor, write: Write | None = None, norm: Any = None
    ) -> tuple[Tensor, ...]:
        """With a `write` it does that first, and returns the new streams before stock's results."""
        if write is None and (reason := _why_not_fused(self)):
            announce(reason)
            return super().forward(hidden_streams)
        output, post_mix, residual_mix = write or Write()
        phi, bias, alpha = in_order_of_use(self.fn, self.base, self.scale)
        streams, _, post_mix, residual_mix, x = tileweave.mega_mhc(
            output,
            hidden_streams,
            None,
            post_mix,
            residual_mix,
            phi.float(),
            alpha.float(),
            bias.float(),
            None if norm is None else norm.weight,
            hc_eps=self.hc_eps,
            norm_eps=0.0 if norm is None else norm.variance_epsilon,
            projection_eps=self.input_norm.variance_epsilon,
            num_iters=self.hc_sinkhorn_iters,
            backend=self.backend,
        )
        results = post_mix, residual_mix, x
        return results if write is None else (streams, *results)


class DeepseekV4DecoderLayer(stock.DeepseekV4DecoderLayer):
    """Takes and returns the streams, so hooks and checkpointing see no change."""

    backend = "auto"

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None, *inputs: Any, **keywords: Any
    ) -> Tensor:
        keywords.update(zip(_ATTENTION_INPUTS, inputs, strict=False))
        streams, post_mix, residual_mix, x = self._read("attn_hc", hidden_states, Write())
        x, _ = self.self_attn(hidden_states=x, **keywords)
        write = Write(x.to(streams.dtype), post_mix, residual_mix)
        streams, post_mix, residual_mix, x = self._read("ffn_hc", streams, write)
        x = self.mlp(x, input_ids=input_ids)
        return self._write(streams, Write(x.to(streams.dtype), post_mix, residual_mix))

    def _read(self, name: str, streams: Tensor, write: Write) -> tuple[Tensor, ...]:
        """Returns the streams after `write`, the next two mixes, and the next sublayer's input."""
        connection, norm = getattr(self, name), getattr(self, _NORMS[name])
        connection_reason, norm_reason = _why_called(self, name)
        if connection_reason:
            announce(connection_reason)
            streams = self._write(streams, write)
            post_mix, residual_mix, x = connection(streams)
            return streams, post_mix.float(), residual_mix.float(), norm(x)
        if norm_reason:
            announce(norm_reason)
            streams, post_mix, residual_mix, x = connection(streams, write)
            return streams, post_mix, residual_mix, norm(x)
        return connection(streams, write, norm)

    def _write(self, streams: Tensor, write: Write) -> Tensor:
        output, post_mix, residual_mix = write
        if output is None or post_mix is None or residual_mix is None:
            return streams
        return tileweave.mhc_post_mix(output, streams, post_mix, residual_mix, backend=self.backend)


def _why_not_fused(connection: Any) -> str | None:
    return why_not_plain("input_norm", connection.input_norm, DeepseekV4UnweightedRMSNorm)


def _why_called(layer: nn.Module, name: str) -> tuple[str | None, str | None]:
    """Why a hyper-connection must get the stock call, and why the norm after it must be called."""
    connection, norm = getattr(layer, name), getattr(layer, _NORMS[name])
    return (
        why_not_plain(name, connection, DeepseekV4HyperConnection) or _why_not_fused(connection),
        why_not_plain(_NORMS[name], norm, DeepseekV4RMSNorm),
    )


def convert(model: nn.Module, backend: str, report: Report) -> None:
    for label, theirs, ours in (
        ("hyper-connection", stock.DeepseekV4HyperConnection, DeepseekV4HyperConnection),
        ("decoder layer", stock.DeepseekV4DecoderLayer, DeepseekV4DecoderLayer),
    ):
        for name, module in model.named_modules():
            if not isinstance(module, theirs):
                continue
            if reason := adopt(f"the {label}", module, theirs, ours):
                report.leave(name, reason)
            else:
                module.backend = backend
                report.swapped[f"{label}s"] += 1
    for name, module in model.named_modules():
        kind = type(module).__name__
        if isinstance(module, DeepseekV4DecoderLayer):
            for connection in _NORMS:
                for reason in filter(None, _why_called(module, connection)):
                    report.leave(name, reason)
        elif kind.endswith("HyperConnection") and "DeepseekV4" not in kind:
            report.leave(name, f"{kind} is not DeepSeek-V4's")
