"""The typed settings of a training job. The defaults are the `tiny` model and its recipe.

A field that defaults to MISSING is filled in by `preflight.prepare` unless the user sets it.
"""

import math
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

MISSING: Any = "???"  # OmegaConf's mark. `tileweave qualify` needs these classes without OmegaConf.
BYTES = "bytes"  # The tokenizer that needs no files.

NAME_KEYS = {"data.path", "data.text_field", "data.tokenizer", "data.cache_dir"}
"""Their values are names, even where they look like `007`, `2024.10` or `[draft]`."""
NAME_KEYS |= {"model.pretrained", "kernels.tile_table", "checkpoint.dir", "checkpoint.resume"}
NAME_KEYS |= {"hydra.run.dir", "hydra.sweep.dir"}


@dataclass
class FrameworkConfig:
    """A framework subclasses this to add settings of its own."""

    name: str = MISSING


@dataclass
class LatentAttentionConfig:
    """Multi-head latent attention. `model.head_dim` is the part of a key that is not rotated."""

    query_rank: int = 1536
    key_value_rank: int = 512
    rope_dim: int = 64
    value_dim: int = 128


@dataclass
class SigmoidRouterConfig:
    """DeepSeek-V3's router. A bias on each score, which only the choice sees, evens the load."""

    num_groups: int = 1
    groups_per_token: int = 1  # A group scores the sum of its top_k / groups_per_token best.
    scale: float = 1.0  # Of the routing weights.
    bias_rate: float = 1e-3  # How far a step moves each bias.


@dataclass
class DeepSeekV4Config:
    """DeepSeek-V4's attention, router and prediction layers. The defaults are V4-Flash's."""

    # Each layer's tokens to a compressed key: 4 with an indexer, 128, or 0 for the window alone.
    compress_ratios: list[int] = field(default_factory=list)  # Spare ones are ignored.
    window: int = 128
    query_rank: int = 1024
    rope_dim: int = 64  # The part of `model.head_dim` that is rotated.
    output_groups: int = 8
    output_rank: int = 1024  # Of each group.

    # The rotation in layers with compressed keys.
    compressed_rope_base: float = 160000.0
    yarn_factor: float = 16.0
    yarn_length: int = 65536

    index_heads: int = 64
    index_dim: int = 128
    index_top_k: int = 512
    index_loss_weight: float = 0.01

    num_hash_layers: int = 3  # The first layers choose experts by the token's id.
    router_scale: float = 1.5
    bias_rate: float = 1e-3

    num_prediction_layers: int = 1
    prediction_loss_weight: float = 0.1


@dataclass
class ModelConfig:
    """A decoder with RMSNorm, rotary attention and SwiGLU experts, without biases or dropout."""

    pretrained: str | None = None  # A Hugging Face name or folder, which then decides the shape.
    quantize: str | None = None  # "nf4" packs its 16-bit experts as they are read, for a LoRA.
    vocab_size: int = MISSING  # The tokenizer's, rounded up to a multiple of 128.
    tie_embeddings: bool = False
    num_layers: int = 2
    hidden_size: int = 128
    norm_eps: float = 1e-6
    init_std: float = 0.02

    num_heads: int = 4
    num_kv_heads: int = 4
    head_dim: int = 32
    qk_norm: bool = False
    rope_base: float = 10000.0
    latent_attention: LatentAttentionConfig | None = None

    num_dense_layers: int = 0  # The first layers have a plain FFN in place of experts.
    dense_size: int = 256
    num_experts: int = 8
    top_k: int = 2
    expert_size: int = 64
    shared_expert_size: int = 64  # 0 for none.
    swiglu_limit: float | None = None
    sigmoid_router: SigmoidRouterConfig | None = None  # None is softmax.
    aux_loss_weight: float = 0.01

    mhc: str = "classic"  # classic, shifted or none
    num_streams: int = 4
    sinkhorn_iters: int = 20

    deepseek_v4: DeepSeekV4Config | None = None

    @property
    def scores_per_group(self) -> int | None:
        """How many of a group's scores are summed to rank it. None where no group is left out."""
        router = self.sigmoid_router
        if router is None or router.groups_per_token == router.num_groups:
            return None
        return self.top_k // router.groups_per_token


@dataclass
class LayoutConfig:
    ep: int = MISSING  # Fitted to the ranks or accelerators present; 2 on a CPU.
    tp: int = 1
    pp: int = 1
    dp: int = MISSING  # Copies of the ep x tp x pp grid: 1, or what fills a torchrun job.
    stages: list[int] | None = None  # Layers in each pipeline stage. None is as even as can be.

    @property
    def sizes(self) -> dict[str, int]:
        return {"ep": self.ep, "tp": self.tp, "pp": self.pp, "dp": self.dp}

    @property
    def num_ranks(self) -> int:
        return self.ep * self.tp * self.pp * self.dp

    @property
    def num_data_ranks(self) -> int:
        """How many different slices of a batch are read."""
        return self.ep * self.dp


@dataclass
class KernelsConfig:
    backend: str = "auto"  # A Tileweave backend, or "stock" for the framework's own layers.
    transport: str = "auto"
    fp8: str | None = None  # "blockwise" runs the routed experts' matmuls in FP8.
    tile_table: str | None = None

    @property
    def stock(self) -> bool:
        return self.backend == "stock"


@dataclass
class DataConfig:
    path: Any = None  # A file or folder, or a list. None is the text of Python's own help topics.
    weights: list[float] | None = None  # Each path's share of the sequences. None is by size.
    text_field: str | None = None  # Of records. None is `text`, or the conversation.
    encoding: str | None = None  # None reads UTF-8, UTF-16 and UTF-32.
    tokenizer: str = BYTES  # Or a Hugging Face name or folder.
    validation_fraction: float = 0.05  # Held out from the end of each path.
    cache_dir: str | None = None  # For tokenized text. None is the user's cache folder.
    pack: bool = True  # Several conversations to a sequence, where the model can keep them apart.
    accept_changes: bool = False  # Resume although a path's files have changed.

    @property
    def paths(self) -> list[str | None]:
        """Released checkpoints hold a name such as 2024 as a number."""
        entries = self.path if isinstance(self.path, list) else [self.path]
        return [None if entry is None else str(entry) for entry in entries]


@dataclass
class TrainConfig:
    steps: int = 100
    seed: int = 0
    dtype: str = "float32"  # float32, bfloat16 or float16
    device: str = "auto"  # cpu, cuda or npu
    seq_length: int = 64
    global_batch_size: int = 16  # Sequences a step over all ranks, so layouts see the same data.
    micro_batch_size: int = MISSING  # A rank's whole share, unless set.
    recompute: bool = False  # Recompute each layer's activations in the backward.

    # AdamW. Weight decay applies to matrices only.
    lr: float = 3e-3
    schedule: str = "constant"  # After the warm-up: constant, linear or cosine
    warmup_steps: int = 10
    decay_steps: int | None = None  # The step at which the rate reaches its floor. None is `steps`.
    min_lr_ratio: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    adam_eps: float = 1e-8
    weight_decay: float = 0.1
    clip_grad_norm: float = 1.0  # 0 for none.

    validate_every: int = 50  # And after the last step. 0 for never.
    validation_batches: int = 4
    tensorboard: bool = True
    timeout_seconds: int = 1800  # How long a rank waits for the others.


@dataclass
class CheckpointConfig:
    dir: str | None = None  # None is `checkpoints` in the job's output folder.
    every: int = 0  # Also save each time this many steps are done.
    at_end: bool = True
    keep: int = 2
    resume: str | None = None  # An earlier job's folder, a checkpoint folder or one checkpoint.


@dataclass
class Config:
    framework: FrameworkConfig = field(default_factory=FrameworkConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)
    kernels: KernelsConfig = field(default_factory=KernelsConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    dry_run: bool = False

    @property
    def num_micro_batches(self) -> int:
        per_round = self.train.micro_batch_size * self.layout.num_data_ranks
        return self.train.global_batch_size // per_round

    @property
    def stages(self) -> list[range]:
        """Each pipeline stage's layers. Spare ones avoid the two stages with the vocabulary."""
        pp = self.layout.pp
        size, spare = divmod(self.model.num_layers, pp)
        longer = [*range(1, pp - 1), 0][:spare]
        sizes = self.layout.stages or [size + (stage in longer) for stage in range(pp)]
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def require_divides(self, part: str, *wholes: str) -> None:
        """Each argument is a key, such as `layout.tp`. `part` may be a product, `a x b`."""
        size = math.prod(attrgetter(key)(self) for key in part.split(" x "))
        for whole in wholes:
            if (total := attrgetter(whole)(self)) % size:
                raise ValueError(
                    f"{part}={size} does not divide {whole}={total}; change one of them"
                )
