"""The sizes of DeepSeek-V4's attention, which depend on the layer.

The prediction layers follow the last one, and have only the window.
"""

from tileweave_recipes.config import Config, DeepSeekV4Config, ModelConfig


def with_prediction_layers(model: ModelConfig, stage: range) -> range:
    if (v4 := model.deepseek_v4) and stage.stop == model.num_layers:
        return range(stage.start, stage.stop + v4.num_prediction_layers)
    return stage


def count_parameters(model: ModelConfig, v4: DeepSeekV4Config, index: int) -> int:
    """Of a layer's attention, of what closes the streams after it, and of a prediction's input."""
    hidden, dim, ratio = model.hidden_size, model.head_dim, _ratio(model, v4, index)
    count = v4.query_rank * (hidden + 1 + model.num_heads * dim) + (hidden + 1) * dim
    count += v4.output_rank * (model.num_heads * dim + v4.output_groups * hidden) + model.num_heads
    if ratio == 128:
        count += dim * (2 * hidden + ratio + 1)
    if ratio == 4:  # Its groups overlap, so a token has two projections. The indexer's do too.
        count += (dim + v4.index_dim) * (2 * (2 * hidden + ratio) + 1)
        count += v4.index_heads * (v4.query_rank * v4.index_dim + hidden)
    if index >= model.num_layers - 1:
        count += model.num_streams * (model.num_streams * hidden + 1) + 1
    if index >= model.num_layers:
        count += hidden * (2 * hidden + 3)
    return count


def count_operations(config: Config, v4: DeepSeekV4Config, index: int) -> float:
    """Of a token's scores and their sum, in the forward."""
    model = config.model
    indexer = _num_indexed(config, v4, index) * v4.index_heads * v4.index_dim
    return 4 * _num_keys(config, v4, index) * model.num_heads * model.head_dim + indexer


def kept_bytes(config: Config, v4: DeepSeekV4Config, index: int, width: int, norm: int) -> float:
    """What the backward keeps of a token. `norm` is that for each value of a norm."""
    model, ratio = config.model, _ratio(config.model, v4, index)
    queries = model.num_heads * model.head_dim
    size = 3 * queries * width + (v4.query_rank + model.head_dim) * norm
    size += v4.output_groups * v4.output_rank * width
    if ratio:
        size += 8 * (2 * (model.head_dim + v4.index_dim) if ratio == 4 else model.head_dim)
    if ratio == 4:
        size += v4.index_heads * v4.index_dim * width
    if index >= model.num_layers - 1:  # The streams are closed in FP32.
        size += 4 * model.num_streams * model.hidden_size
    if index >= model.num_layers:
        size += (model.num_streams + 1) * model.hidden_size * norm
    if _is_fused(config):
        return size
    # Torch's operators copy each token's keys in FP32, and keep its scores.
    keys = _num_keys(config, v4, index)
    return size + (4 - width) * queries + 4 * keys * (model.head_dim + 2 * model.num_heads)


def working_bytes(config: Config, v4: DeepSeekV4Config, index: int) -> float:
    """What the attention's backward adds for a moment."""
    model = config.model
    if _is_fused(config):
        return 4 * model.num_heads * model.head_dim
    keys = _num_keys(config, v4, index) * (2 * model.head_dim + 3 * model.num_heads)
    return 4 * max(keys, 3 * _num_indexed(config, v4, index) * (v4.index_heads + model.num_heads))


def _is_fused(config: Config) -> bool:
    return getattr(config.framework, "fused_attention", False)


def _ratio(model: ModelConfig, v4: DeepSeekV4Config, index: int) -> int:
    return v4.compress_ratios[index] if index < model.num_layers else 0


def _num_indexed(config: Config, v4: DeepSeekV4Config, index: int) -> int:
    return config.train.seq_length // 4 if _ratio(config.model, v4, index) == 4 else 0


def _num_keys(config: Config, v4: DeepSeekV4Config, index: int) -> int:
    """The most that a token attends to."""
    length, ratio = config.train.seq_length, _ratio(config.model, v4, index)
    compressed = length // ratio if ratio else 0
    return min(v4.window, length) + (min(compressed, v4.index_top_k) if ratio == 4 else compressed)
