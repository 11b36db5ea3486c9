"""Parameters and memory of a job, by arithmetic alone."""

import math
from dataclasses import dataclass

from tileweave_recipes.config import Config, ModelConfig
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


def estimate(config: Config) -> Estimate:
    model, layout = config.model, config.layout
    layers = [_layer_parameters(model, index) for index in range(model.num_layers)]
    embedding = model.vocab_size * model.hidden_size
    ends = embedding * (1 if model.tie_embeddings else 2) + model.hidden_size
    dense = ends + sum(sliced + copied for sliced, copied, _ in layers)
    experts = sum(routed for _, _, routed in layers)

    # The last pipeline stage has the output layer and the fewest dense layers.
    sliced, copied, routed = map(sum, zip(*layers[config.stages[-1].start :], strict=True))
    own_dense = (sliced + (ends if layout.pp == 1 else embedding)) / layout.tp + copied
    own_experts = routed / layout.ep
    whole = own_dense + own_experts
    sharded = own_dense / layout.num_data_ranks + own_experts / (layout.dp * layout.tp)
    framework = load_framework(config.framework.name)
    stage, trained = framework.zero_stage(config), framework.trained_share(config)
    width = 4 if config.train.dtype == "float32" else 2
    return Estimate(
        num_parameters=dense + experts,
        num_active_parameters=dense + experts * model.top_k // model.num_experts,
        weight_bytes=math.ceil(width * (sharded if stage >= 3 else whole)),
        gradient_bytes=math.ceil(4 * trained * (sharded if stage >= 2 else whole)),
        # Two moments, and beside 16-bit weights their FP32 master copy.
        optimizer_bytes=math.ceil(
            (8 if width == 4 else 12) * trained * (sharded if stage >= 1 else whole)
        ),
        activation_bytes=_activation_bytes(config, width),
    )


def describe(config: Config) -> str:
    sizes, layout = estimate(config), config.layout
    rows = {
        "parameters": f"{sizes.num_parameters:,}",
        "active for a token": f"{sizes.num_active_parameters:,}",
        "ranks": f"{layout.num_ranks} (ep {layout.ep}, tp {layout.tp}, pp {layout.pp}, "
        f"dp {layout.dp}), {config.train.dtype}",
        "estimated memory a rank": format_bytes(sizes.total_bytes),
        "  weights": format_bytes(sizes.weight_bytes),
        "  gradients": format_bytes(sizes.gradient_bytes),
        "  optimizer": format_bytes(sizes.optimizer_bytes),
        "  activations": format_bytes(sizes.activation_bytes),
    }
    try:
        rows["exports as"] = load_framework(config.framework.name).export_class(config)
    except ValueError as error:
        rows["cannot be exported"] = str(error)
    return "\n".join(f"{name:<25}{value}" for name, value in rows.items())


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _layer_parameters(model: ModelConfig, index: int) -> tuple[int, int, int]:
    """Those that tensor parallelism slices, those that it copies, and the routed experts'."""
    hidden, heads, head_dim = model.hidden_size, model.num_heads, model.head_dim
    copied = 2 * hidden
    if latent := model.latent_attention:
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
    if index < model.num_dense_layers:
        return sliced + 3 * hidden * model.dense_size, copied, 0
    return (
        sliced + 3 * hidden * model.shared_expert_size,
        copied + model.num_experts * hidden,
        model.num_experts * 3 * hidden * model.expert_size,
    )


def _activation_bytes(config: Config, width: int) -> int:
    """What the backward keeps, for evenly loaded experts and attention that stores no scores."""
    model, layout, train = config.model, config.layout, config.train
    residual = model.hidden_size * (1 if model.mhc == "none" else model.num_streams)
    attention = 2 * model.head_dim * (model.num_heads + model.num_kv_heads)
    experts = model.top_k * (model.hidden_size + 2 * model.expert_size)
    layer = 2 * residual + 4 * model.hidden_size + attention + experts
    layer += 3 * model.shared_expert_size
    # The first pipeline stage holds a micro-batch for each stage after it.
    held = len(config.stages[0]) * min(layout.pp, config.num_micro_batches)
    values = held * residual + layer if train.recompute else held * layer
    logits = 2 * 4 * model.vocab_size  # In FP32, with their gradient.
    return train.micro_batch_size * train.seq_length * (values * width + logits) // layout.tp
