"""How long a step takes at a hardware file's peak rates, with even routing.

The routed experts are simulated. The rest is counted, with no overlap, so that tensor, pipeline and
data parallelism each have their price.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tileweave_plan.hardware import Hardware
from tileweave_plan.moe import CollectiveMoe, MoeSpec, plan_collective_moe
from tileweave_plan.simulate import simulate
from tileweave_recipes.config import Config
from tileweave_recipes.planning import deepseek_v4
from tileweave_recipes.planning.estimate import rank_parameters
from tileweave_recipes.planning.placement import spans_hosts
from tileweave_recipes.trainers import load_framework


class StepTime(NamedTuple):
    seconds: float
    moe_seconds: float
    """Of the stage with the most MoE layers: dispatch, routed experts and combine."""


def step_time(config: Config, hardware: Hardware) -> StepTime:
    costs, num_batches = _Costs(config, hardware), config.num_micro_batches
    stages = config.stages
    moe = [costs.moe(stage) for stage in stages]
    times = [routed + costs.rest(stage) for routed, stage in zip(moe, stages, strict=True)]
    # The first micro-batch passes every stage, and the others follow at the slowest one's pace.
    pipeline = sum(times) + (num_batches - 1) * max(times)
    return StepTime(pipeline + max(map(costs.update, stages)), num_batches * max(moe))


class _Costs:
    def __init__(self, config: Config, hardware: Hardware) -> None:
        self.config, self.hardware, train = config, hardware, config.train
        self.num_tokens = train.micro_batch_size * train.seq_length
        self.width = 4 if train.dtype == "float32" else 2
        self.num_forwards = 1 + train.recompute

    def moe(self, stage: range) -> float:
        """One micro-batch's. A rank has all of its tensor-parallel group's tokens."""
        model, layout, hardware = self.config.model, self.config.layout, self.hardware
        sizes = (model.hidden_size, model.expert_size // layout.tp, model.num_experts // layout.ep)
        shape = MoeSpec(self.num_tokens, *sizes, model.top_k, self.config.train.dtype)
        neighbours = self._neighbours(layout.ep, layout.tp)
        forward, backward = _simulate(shape, layout.ep, neighbours, hardware)
        layers = deepseek_v4.with_prediction_layers(model, stage)
        num_layers = sum(index >= model.num_dense_layers for index in layers)
        return num_layers * (self.num_forwards * forward + backward)

    def rest(self, stage: range) -> float:
        """One micro-batch's other matmuls, attention, and transfers of the residual stream."""
        config, model, layout = self.config, self.config.model, self.config.layout
        hardware, latent = self.hardware, model.latent_attention
        dense, _ = rank_parameters(config, stage)
        head = model.head_dim + (latent.rope_dim + latent.value_dim if latent else model.head_dim)
        attention = len(stage) * config.train.seq_length * model.num_heads * head / layout.tp
        if v4 := model.deepseek_v4:
            layers = deepseek_v4.with_prediction_layers(model, stage)
            attention = sum(deepseek_v4.count_operations(config, v4, index) for index in layers)
        operations = (self.num_forwards + 2) * self.num_tokens * (2 * dense + attention)
        rate = hardware.num_cores * hardware.cube_operations_per_second
        seconds = operations / rate * (hardware.fp32_slowdown if self.width == 4 else 1)
        traffic = dense * ((self.num_forwards + 1) * self.width + 8)
        seconds += traffic / hardware.memory_bytes_per_second

        residual = self.num_tokens * model.hidden_size * self.width
        # In each pass, attention and the FFN both gather their input and scatter their output.
        seconds += 4 * (self.num_forwards + 1) * len(stage) * self._gather(residual, layout.tp, 1)
        if layout.pp > 1:
            streams = 1 if model.mhc == "none" else model.num_streams
            stride = layout.num_ranks // layout.pp
            seconds += 2 * self._gather(2 * streams * residual / layout.tp, 2, stride)
        return seconds

    def update(self, stage: range) -> float:
        """A step's scatters of gradients and gathers of weights, and its optimizer."""
        config, layout = self.config, self.config.layout
        framework = load_framework(config.framework.name)
        zero, trained = framework.zero_stage(config), framework.trained_share(config)
        num_batches = config.num_micro_batches
        scatters = trained * (num_batches if zero >= 2 else 1)
        gathers = (self.num_forwards + 1) * num_batches if zero >= 3 else trained
        groups = ((layout.num_data_ranks, layout.tp), (layout.dp, layout.tp * layout.ep))
        seconds = 0.0
        for count, (size, stride) in zip(rank_parameters(config, stage), groups, strict=True):
            seconds += self._gather(count * (4 * scatters + self.width * gathers), size, stride)
            # Adam reads four FP32 values, and writes three.
            seconds += 28 * trained * count / size / self.hardware.memory_bytes_per_second
        return seconds

    def _neighbours(self, size: int, stride: int) -> int:
        """How many of a group of `size` ranks, `stride` apart, share a host."""
        per_host = self.hardware.ranks_per_host
        if not spans_hosts(size * stride, self.config.layout.num_ranks, per_host):
            return size
        return max(min(per_host // stride, size // 2 if size * stride < per_host else size - 1), 1)

    def _gather(self, num_bytes: float, size: int, stride: int) -> float:
        """A ring's all-gather or reduce-scatter. All its members on a host use the network."""
        hardware = self.hardware
        rate, latency = hardware.link_bytes_per_second, hardware.link_latency_seconds
        if (neighbours := self._neighbours(size, stride)) < size:
            rate = min(rate, neighbours * hardware.network_bytes_per_second)
            latency = hardware.network_latency_seconds
        return (size - 1) * (num_bytes / size / rate + latency)


@cache
def _simulate(shape: MoeSpec, ep: int, neighbours: int, hardware: Hardware) -> tuple[float, float]:
    """One layer's forward and backward. One plan for all layouts keeps their times comparable."""
    spec = CollectiveMoe.of(shape, ep) if ep > 1 else CollectiveMoe(shape, 1, 1)
    if hardware.ranks_per_host:
        hardware = replace(hardware, ranks_per_host=neighbours)
    forward, backward = (plan_collective_moe(spec, way) for way in ("forward", "backward"))
    return simulate(forward, hardware).seconds, simulate(backward, hardware).seconds
