"""Parameters and memory of a job, by arithmetic alone."""

import math
from dataclasses import dataclass

from tabulate import tabulate

from tileweave_recipes.config import Config, ModelConfig
from tileweave_recipes.planning import deepseek_v4
from tileweave_recipes.planning.activations import Activations
from tileweave_recipes.planning.placement import place
from tileweave_recipes.trainers import load_framework


@dataclass(frozen=True)
class Estimate:
    """Counts are of the whole model. Bytes are those of the fullest rank."""

    num_parameters: int
    num_active_parameters: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int

    @property
    def state_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + self.activation_bytes


def estimate(config: Config, ranks_per_host: int | None = None) -> Estimate:
    """`ranks_per_host` decides the transport, as in `place`."""
    model = config.model
    sliced, copied, experts = _parameters(model, range(model.num_layers))
    ends = model.vocab_size * model.hidden_size * (1 if model.tie_embeddings else 2)
    dense = ends + model.hidden_size + sliced + copied
    framework = load_framework(config.framework.name)
    dense, experts = framework.count_parameters(config) or (dense, experts)
    use = framework.memory_use(config)
    token = Activations(config, use, place(config, ranks_per_host).transport)
    # A stage holds a micro-batch for itself and for each stage after it.
    stages = (
        _stage_bytes(config, token, stage, min(num_held, config.num_micro_batches))
        for num_held, stage in enumerate(reversed(config.stages), 1)
    )
    return Estimate(
        dense + experts,
        dense + experts * model.top_k // model.num_experts,
        *map(math.ceil, max(stages, key=sum)),
    )


def rank_parameters(config: Config, stage: range) -> tuple[float, float]:
    """What one rank of a stage computes with: the dense parameters, and the routed experts'."""
    model, layout = config.model, config.layout
    if counts := load_framework(config.framework.name).count_parameters(config):
        return counts[0] / layout.tp / layout.pp, counts[1] / layout.ep / layout.tp / layout.pp
    sliced, copied, routed = _parameters(model, stage)
    num_ends = (stage.start == 0) + (stage.stop == model.num_layers)
    # Prediction layers have a copy of the embedding.
    num_ends += deepseek_v4.with_prediction_layers(model, stage) != stage
    tables = min(num_ends, 1 if model.tie_embeddings else 2) * model.vocab_size * model.hidden_size
    if load_framework(config.framework.name).memory_use(config).splits_sequences:
        sliced, tables = sliced + tables, 0
    return sliced / layout.tp + copied + tables, routed / layout.ep / layout.tp


def _stage_bytes(config: Config, token: Activations, stage: range, num_held: int) -> list[float]:
    """A rank's weights, gradients and optimizer state, and how far its peak lies above them."""
    model, layout, train = config.model, config.layout, config.train
    framework = load_framework(config.framework.name)
    zero, trained = framework.zero_stage(config), framework.trained_share(config)
    use, width, is_last = token.use, token.width, stage.stop == model.num_layers

    table = model.vocab_size * model.hidden_size * token.share
    dense, experts = rank_parameters(config, stage)
    whole, shard = dense + experts, dense / layout.num_data_ranks + experts / layout.dp
    held = 0 if use.held_expert_bytes is None else experts
    managed, own = whole - held, shard - held / layout.dp
    weights = width * (own if zero >= 3 else managed) + held * (use.held_expert_bytes or 0)
    gradients = (width if use.bucket_size else 4) * trained * (shard if zero >= 2 else whole)
    # Two moments, and an FP32 master copy unless the weights serve as that.
    optimizer = (12 if use.bucket_size or width < 4 else 8) * trained * (shard if zero else whole)

    layers = deepseek_v4.with_prediction_layers(model, stage)
    kept = num_held * sum(token.residual() if train.recompute else token.layer(i) for i in layers)
    working = max(token.backward(i) + train.recompute * token.layer(i) for i in layers)
    num_tokens = train.micro_batch_size * train.seq_length
    kept += token.buffers()
    at_loss = num_tokens * (kept + is_last * token.loss())
    in_layer = num_tokens * (kept + working)
    if not use.bucket_size:
        # Gloo copies the gradients that it reduces.
        copied = 4 * token.on_cpu * max(dense * (layout.ep > 1), experts * (layout.dp > 1))
        peaks = [at_loss + width * table * is_last, in_layer, copied]
        return [weights, gradients, optimizer, max(peaks)]

    # The first micro-batch's activations are gone before its gradients are all there.
    absent = gradients if config.num_micro_batches == 1 and zero < 3 else 0
    bucket = width * min(whole, use.bucket_size)
    peaks = [at_loss - absent, in_layer + bucket - absent, bucket, 4 * trained * shard]
    if zero >= 3:  # Its bucket stays, and it gathers weights ahead of their use.
        gathered = width * min(managed - own, 5e7 + managed / len(stage))
        peaks = [bucket + gathered + max(at_loss, in_layer), bucket + 4 * trained * shard]
    return [weights, gradients, optimizer, max(peaks)]


def describe(config: Config) -> str:
    sizes, layout = estimate(config), config.layout
    rows = {
        "parameters": f"{sizes.num_parameters:,}",
        "active for a token": f"{sizes.num_active_parameters:,}",
        "ranks": f"{layout.num_ranks} (ep {layout.ep}, tp {layout.tp}, pp {layout.pp}, "
        f"dp {layout.dp}), {config.train.dtype} on train.device={config.train.device}",
        "estimated memory a rank": format_bytes(sizes.total_bytes),
        "  weights": format_bytes(sizes.weight_bytes),
        "  gradients": format_bytes(sizes.gradient_bytes),
        "  optimizer": format_bytes(sizes.optimizer_bytes),
        "  activations, buffers": format_bytes(sizes.activation_bytes),
    }
    table = [*rows.items(), describe_export(config)]
    return tabulate(table, tablefmt="plain", disable_numparse=True, preserve_whitespace=True)


def describe_export(config: Config) -> tuple[str, str]:
    try:
        return "exports as", load_framework(config.framework.name).export_class(config)
    except ValueError as error:
        return "cannot be exported", str(error)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _parameters(model: ModelConfig, layers: range) -> tuple[int, int, int]:
    """Those that tensor parallelism slices, those that it copies, and the routed experts'."""
    hidden, heads, head_dim = model.hidden_size, model.num_heads, model.head_dim
    copied, layers = 2 * hidden, deepseek_v4.with_prediction_layers(model, layers)
    varying = 0
    if v4 := model.deepseek_v4:
        sliced, varying = 0, sum(deepseek_v4.count_parameters(model, v4, i) for i in layers)
    elif latent := model.latent_attention:
        ranks = latent.query_rank + latent.key_value_rank
        copied += hidden * (ranks + latent.rope_dim) + ranks * model.qk_norm
        sliced = heads * (
            latent.query_rank * (head_dim + latent.rope_dim)
            + latent.key_value_rank * (head_dim + latent.value_dim)
            + latent.value_dim * hidden
        )
    else:
        copied += 2 * head_dim * model.qk_norm
        sliced = 2 * hidden * head_dim * (heads + model.num_kv_heads)
    if model.mhc != "none":
        coefficients = model.num_streams * (model.num_streams + 2)
        copied += 2 * (coefficients * (model.num_streams * hidden + 1) + 3)
    num_dense = sum(index < model.num_dense_layers for index in layers)
    num_moe = len(layers) - num_dense
    plain = num_dense * model.dense_size + num_moe * model.shared_expert_size
    return (
        len(layers) * sliced + 3 * hidden * plain,
        len(layers) * copied + varying + num_moe * model.num_experts * hidden,
        num_moe * model.num_experts * 3 * hidden * model.expert_size,
    )
