"""The bytes that one token of a micro-batch takes on a rank, for evenly loaded experts."""

from tileweave_recipes.config import Config
from tileweave_recipes.planning import deepseek_v4
from tileweave_recipes.trainers import MemoryUse


class Activations:
    def __init__(self, config: Config, use: MemoryUse, transport: str) -> None:
        self.config, self.model, self.use, self.tp = config, config.model, use, config.layout.tp
        self.transport = transport
        self.width = 4 if config.train.dtype == "float32" else 2
        self.on_cpu = config.train.device == "cpu"
        self.share = 1 / self.tp if use.splits_sequences else 1
        # A norm keeps its input and its output. A CPU has no fused one, and keeps two FP32 steps.
        self.norm = self.width + (8 if self.on_cpu else self.width)
        self.num_streams = 1 if self.model.mhc == "none" else self.model.num_streams

    def residual(self) -> float:
        return self.num_streams * self.model.hidden_size * self.width * self.share

    def layer(self, index: int) -> float:
        """What the backward keeps."""
        model, is_dense = self.model, index < self.model.num_dense_layers
        plain = model.dense_size if is_dense else model.shared_expert_size
        ffn = self.use.ffn_values * plain * self.width / self.tp
        return (
            2 * self._boundary()
            + self._attention(index)
            + ffn
            + (0 if is_dense else self._experts())
        )

    def backward(self, index: int) -> float:
        """What a layer's backward adds for a moment."""
        model, stock = self.model, self.config.kernels.stock
        rows = 2.0
        if self.transport == self.config.framework.name:  # It sorts them, and under tp gathers.
            rows += (self.use.padding if stock else 1) * (2 if self.tp > 1 else 1)
        values = model.top_k * (rows * model.hidden_size + 3 * model.expert_size / self.tp)
        if index < model.num_dense_layers:
            values = 3 * model.dense_size / self.tp
        plain_mhc = stock and self.use.plain_autograd and model.mhc != "none"
        streams = 16 * self.num_streams * model.hidden_size * plain_mhc
        scores = 3 * self._scores()
        if v4 := model.deepseek_v4:
            scores = deepseek_v4.working_bytes(self.config, v4, index)
        return max(values * self.width, scores, streams) + self.residual()

    def loss(self) -> float:
        """The last norm, and the logits in FP32 with what their gradient takes."""
        size = 12 if self.use.plain_autograd else 4 if self.width == 4 else 6
        if v4 := self.model.deepseek_v4:
            size += 4 * v4.num_prediction_layers
        return (self.model.vocab_size * size + self.model.hidden_size * self.norm) * self.share

    def buffers(self) -> float:
        """What all layers share for push or pull. On a CPU it is shared memory, not tensors."""
        if self.on_cpu or self.transport not in ("push", "pull"):
            return 0
        rows = 3.5 * self.model.top_k + 2 * (self.transport == "pull")
        return rows * self.model.hidden_size * self.width

    def _boundary(self) -> float:
        model, width, streams = self.model, self.width, self.num_streams
        size, mixes = self.norm, 0
        if model.mhc != "none" and not self.config.kernels.stock:
            size, mixes = (streams + 2) * width, 3
        elif model.mhc != "none" and self.use.plain_autograd:
            size += 4 * (1 + streams * (1 if width == 4 else 2))
            mixes = 2 * model.sinkhorn_iters
        elif model.mhc != "none":
            size, mixes = size + (streams + 1) * width, 5
        return (size * model.hidden_size + 4 * mixes * streams * (streams + 1)) * self.share

    def _attention(self, index: int) -> float:
        model, width = self.model, self.width
        if v4 := model.deepseek_v4:
            return deepseek_v4.kept_bytes(self.config, v4, index, width, self.norm)
        if (latent := model.latent_attention) is None:
            heads = (model.num_heads + model.num_kv_heads) * model.head_dim
            size = 2.75 * width + model.qk_norm * (self.norm - width)
            return heads * size / self.tp + self._scores()
        heads = model.num_heads * (2 * (model.head_dim + latent.rope_dim) + 2 * latent.value_dim)
        ranks = (latent.query_rank + latent.key_value_rank) * self.norm * self.share
        return heads * (4 if self._scores() else width) / self.tp + ranks + self._scores()

    def _scores(self) -> float:
        """A CPU's fused attention needs keys and values of one width. Fused attention has none."""
        model, latent = self.model, self.model.latent_attention
        if self.use.eager_attention:  # The softmax's result, and a copy for the next matmul.
            return 2 * self.width * model.num_heads * self.config.train.seq_length
        if self.on_cpu and latent and model.head_dim + latent.rope_dim != latent.value_dim:
            return 4 * model.num_heads * self.config.train.seq_length / self.tp
        return 0

    def _experts(self) -> float:
        """Tensor parallelism divides each expert, so a rank has all of its group's tokens."""
        model, use, config = self.model, self.use, self.config
        hidden, size = model.hidden_size, model.expert_size / self.tp
        router = 4 * (4 * model.num_experts + hidden * (use.plain_autograd and self.width < 4))
        if config.kernels.stock:
            values = model.top_k * use.padding * (use.route_rows * hidden + use.ffn_values * size)
        else:
            values = 2 * model.top_k * size + hidden * (self.share < 1)
            if self.transport == "collective":  # A token comes once to each rank that it needs.
                ep = config.layout.ep
                values += hidden * ep * (1 - (1 - 1 / ep) ** model.top_k)
            elif self.transport == config.framework.name:
                values += hidden * model.top_k
        return values * self.width + router * self.share
