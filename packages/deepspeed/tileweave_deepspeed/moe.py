"""DeepSpeed's MoE layer, with MegaMoe in place of its dispatch, experts and combine."""

from typing import Any

from deepspeed.moe import layer as stock
from deepspeed.moe.sharded_moe import MOE_TIMER, MOELayer
from torch import Tensor, nn

import tileweave
from tileweave_deepspeed import stacking, tensor_parallel
from tileweave_deepspeed.experts import SwiGlu, recognise


class MoE(stock.MoE):
    """Takes the arguments of `deepspeed.moe.layer.MoE`, and `mega_moe`'s backend and transport.

    Returns `(output, l_aux, exp_counts)`. The expert must be a SwiGLU without bias.
    """

    def __init__(
        self, *args: Any, backend: str = "auto", transport: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        _convert(self, *_recognise(self), backend, transport)

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """The engine calls this once the weights have their final dtype and device."""
        super().set_deepspeed_parallelism(use_data_before_expert_parallel_)
        routed = self.deepspeed_moe
        for expert in routed.experts.deepspeed_experts:
            if changed := set(dict(expert.named_parameters())) ^ set(routed.form.names):
                raise ValueError(
                    f"the expert's parameters {sorted(changed)} came or went after the layer was "
                    "built, and MegaMoe would ignore that. Merge adapters into the weights, or "
                    "keep deepspeed.moe.layer.MoE for this layer."
                )
        if routed.num_shards not in (1, tensor_parallel.group_size()):
            raise ValueError(
                f"the expert returns {routed.num_shards} times the SwiGLU of its own weights, but "
                f"the tensor-parallel size is {tensor_parallel.group_size()}. Pass "
                "deepspeed.initialize the mpu that the expert is sharded over."
            )
        routed.pack()


def replace_moe[Model: nn.Module](
    model: Model, *, backend: str = "auto", transport: str = "auto"
) -> Model:
    """Converts every `deepspeed.moe.layer.MoE` in place. Call it before `deepspeed.initialize`.

    The parameters stay the same objects. If any layer is refused, none is changed.
    """
    recognised = {}
    for name, layer in model.named_modules():
        if isinstance(layer, stock.MoE):
            try:
                recognised[layer] = _recognise(layer)
            except ValueError as error:
                raise ValueError(f"layer {name or 'model'!r}: {error}") from error
    if not recognised:
        raise ValueError(
            f"model={type(model).__name__} has no deepspeed.moe.layer.MoE layer. For a Hugging "
            "Face model use tileweave_transformers.apply, or replace_autoep with AutoEP."
        )
    for layer, (form, num_shards) in recognised.items():
        if not isinstance(layer, MoE):
            layer.__class__ = _with_mega_moe(type(layer))
        _convert(layer, form, num_shards, backend, transport)
    return model


def _with_mega_moe(layer_class: type) -> type:
    """A user's subclass keeps its methods, and reaches ours through `super()`."""
    return MoE if layer_class is stock.MoE else type(layer_class.__name__, (layer_class, MoE), {})


def _recognise(layer: stock.MoE) -> tuple[SwiGlu, int]:
    routed = layer.deepspeed_moe
    if type(routed) not in (MOELayer, MegaMoELayer):
        raise ValueError(
            f"deepspeed_moe is a {type(routed).__name__}, whose forward would be lost. "
            "Only DeepSpeed's own MOELayer can be replaced."
        )
    if routed.ep_group is not None:
        raise ValueError(
            "it has been through deepspeed.initialize, whose optimizer may own its weights. "
            "Call replace_moe before deepspeed.initialize."
        )
    return recognise(
        routed.experts.deepspeed_experts,
        routed.gate.wg.in_features,
        may_be_sharded=layer.enable_expert_tensor_parallelism,
    )


def _convert(layer: stock.MoE, form: SwiGlu, num_shards: int, backend: str, transport: str) -> None:
    routed = layer.deepspeed_moe
    routed.__class__ = MegaMoELayer
    routed.form, routed.num_shards = form, num_shards
    routed.has_expert_tensor_parallelism = layer.enable_expert_tensor_parallelism
    routed.backend, routed.transport = backend, transport
    # `copy.deepcopy` drops these tags, and DeepSpeed would then average different experts.
    for weight in routed.experts.parameters():
        weight.allreduce, weight.group_name = False, layer.expert_group_name
    routed.pack()


class MegaMoELayer(MOELayer):
    """A stock `MOELayer` becomes one of these in place. Its gate and experts are untouched."""

    form: SwiGlu
    num_shards: int
    has_expert_tensor_parallelism: bool
    backend: str
    transport: str

    def _set_ep_group(self, ep_group: Any) -> None:
        # The gate gets no group: it would only use it to agree on a size to pad to.
        self.ep_group = ep_group

    def weights(self, name: str) -> list[Tensor]:
        return [expert.get_parameter(name) for expert in self.experts.deepspeed_experts]

    def pack(self) -> None:
        """Only before an optimizer has moved the weights into its own buffers."""
        for name in self.form.names:
            stacking.pack(self.weights(name))

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> Tensor:
        if self.ep_size > 1 and self.ep_group is None:
            raise RuntimeError(
                f"ep_size={self.ep_size} needs process groups: call deepspeed.initialize, or the "
                "layer's set_deepspeed_parallelism, before its first forward."
            )
        if self.wall_clock_breakdown:
            self.timers(MOE_TIMER).start()
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        # Routes come as [K, T], with id -1 where one was dropped.
        self.l_aux, _, _, ids, _, weights, self.exp_counts = self.gate(x, used_token, True)
        routes = x, ids.t(), weights.t()
        if self.num_shards > 1:
            output = tensor_parallel.sum_shards(self._run_experts, *routes)
        elif self.has_expert_tensor_parallelism:
            output = self._run_experts(*routes)
        else:
            output = tensor_parallel.split_tokens(self._run_experts, *routes)
        if self.wall_clock_breakdown:
            self.timers(MOE_TIMER).stop()
            self.time_moe = self.timers(MOE_TIMER).elapsed(reset=False)
        return output.reshape(hidden_states.shape)

    def _run_experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        stacked = {name: stacking.stack(self.weights(name)) for name in self.form.names}
        return tileweave.mega_moe(
            x,
            ids,
            weights,
            self.form.gate_up(stacked),
            stacked[self.form.down],
            swiglu_limit=self.form.limit,
            ep_group=self.ep_group if self.ep_size > 1 else None,
            backend=self.backend,
            transport=self.transport,
        )
