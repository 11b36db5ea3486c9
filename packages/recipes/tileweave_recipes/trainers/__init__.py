"""What a training framework provides, and how one is found.

A `Framework` is registered under the `tileweave.trainers` entry point group. Its module is imported
for every job of every framework, so it leaves heavy imports to `build`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from tileweave_plan.moe import Addition
from tileweave_recipes.config import Config, FrameworkConfig

if TYPE_CHECKING:
    import torch

_GROUP = "tileweave.trainers"
# A checkout that was never installed has no entry points, so ours are also listed here.
BUILT_IN = {
    "megatron": "tileweave_recipes.trainers.megatron:MegatronFramework",
    "deepspeed": "tileweave_recipes.trainers.deepspeed:DeepSpeedFramework",
}


NO_LABEL = -100
"""Marks a position that has no loss, as torch's cross-entropy expects."""


class _Pair(NamedTuple):
    tokens: "torch.Tensor"
    labels: "torch.Tensor"  # Already shifted: labels[b, s] follows tokens[b, s]. Or NO_LABEL.


class Batch(_Pair):
    """Tokens and labels, both int64 [micro_batch_size, seq_length] on the rank's device."""

    positions: "torch.Tensor | None" = None
    """Each token's place in its conversation, on the host, where a row holds several. Only a
    framework that `packs_conversations` gets such rows."""


@dataclass(frozen=True)
class StepResult:
    """One rank's view of a step. The training loop combines the ranks."""

    loss: float | None
    """Mean cross-entropy over the labels of this rank's batches, without auxiliary terms. None
    before the last pipeline stage."""

    grad_norm: float | None
    """Of the whole model, before clipping. None if loss scaling skipped the step."""

    expert_load: "torch.Tensor | None" = None
    """[num_layers, num_experts]: routes that this rank's routers chose in this step. Zero for dense
    layers and those of other pipeline stages."""


@dataclass(frozen=True)
class KernelUse:
    """How a trainer calls Tileweave's blocks, as far as their compiled kernels depend on it."""

    experts: Literal["stacked", "paired", "interleaved"] = "stacked"
    """Two stacks; three, with gate and up apart; or one expert's matrices after another's."""

    main_grads: bool = False
    mhc_keywords: Mapping[str, Any] = field(default_factory=dict)
    sorted_rows: bool = False
    """`grouped_experts` on Megatron's flat buffers, in place of `mega_moe`."""
    lora: Addition = field(default_factory=Addition)
    """On both matrices, which are then frozen."""


@dataclass(frozen=True)
class MemoryUse:
    """What sets one framework's memory apart from another's. The defaults are Megatron's."""

    splits_sequences: bool = True
    """Whether tensor parallelism also divides the residual stream and the vocabulary."""

    bucket_size: int = 0
    """Values in ZeRO's bucket. With one, gradients have the weights' dtype and last one step;
    without, they are FP32 and stay."""

    ffn_values: int = 3
    """How many values a stock SwiGLU keeps for each unit of its width."""

    route_rows: int = 1
    """How many rows of the hidden size the stock experts keep for each route."""

    padding: float = 1.0
    """The rows that the stock experts compute, over the routes that there are."""

    plain_autograd: bool = False
    """Whether the loss and the stock mHC keep all that torch's own operators do."""

    eager_attention: bool = False
    """Whether attention keeps a score for every pair of tokens."""

    held_expert_bytes: float | None = None
    """What a routed expert's value takes on the device, where ZeRO does not manage them."""


class Model(Protocol):
    """A model on one rank. Every rank calls every method, in the same order."""

    data_rank: int
    """Which of `layout.num_data_ranks` slices of a batch this rank reads."""

    def evaluate(self, batches: Sequence[Batch]) -> float | None:
        """As `StepResult.loss`, for `config.num_micro_batches` batches. Changes no state."""

    def close(self) -> None:
        """Undoes global state, so that the process can build another model."""


@runtime_checkable
class Predictor(Protocol):
    """What `tileweave sample` needs of a model."""

    def logits(self, tokens: "torch.Tensor") -> "torch.Tensor | None":
        """[B, S, vocab_size] for S a multiple of `layout.tp`. None before the last stage."""


class Trainer(Model, Protocol):
    """A model and its optimizer."""

    def train_step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        """One optimizer step at rate `lr` on the mean loss over all data ranks' labels."""

    def save(self, folder: Path) -> None:
        """Writes weights, optimizer state and the framework's own random state into `folder`."""

    def load(self, folder: Path) -> None: ...


class Framework(ABC):
    """Constructed with no arguments, in the launcher and in every rank."""

    settings: type[FrameworkConfig] = FrameworkConfig
    """The dataclass behind `config.framework`."""

    preload: tuple[str, ...] = ()
    """Modules that are slow to import. On a CPU they are imported once, and ranks fork after."""

    exports: tuple[str, ...] = ()
    """What `Trainer.save` writes and `load` does not read, which users may move or change."""

    pretrained_copy: str | None = None
    """The folder in which `Trainer.save` keeps what a checkpoint needs of `model.pretrained`."""

    machine_settings: tuple[str, ...] = ()
    """The settings that a checkpoint is used without, since another machine may lack them."""

    @abstractmethod
    def unavailable(self) -> str | None:
        """What to install before this framework can run, or None. Imports nothing heavy."""

    def describe_pretrained(self, config: Config) -> dict[str, object]:
        """The `ModelConfig` fields of `config.model.pretrained`, read without its weights."""
        raise ValueError(
            f"framework={config.framework.name} cannot load model.pretrained; "
            "use framework=megatron or deepspeed"
        )

    def check(self, config: Config) -> None:  # noqa: B027
        """Raises ValueError, before any rank starts, for what only this framework cannot run."""

    def packs_conversations(self, config: Config) -> bool:
        """Whether the model keeps apart the conversations that `Batch.positions` describes."""
        return False

    def zero_stage(self, config: Config) -> int:
        """For memory estimates: 1 shards optimizer state, 2 gradients too, 3 weights too."""
        return 0

    def count_parameters(self, config: Config) -> tuple[int, int] | None:
        """The dense and the routed ones, of a model that `config.model` does not fully describe."""
        return None

    def trained_share(self, config: Config) -> float:
        """For memory estimates: the fraction of the parameters that is not frozen."""
        return 1.0

    def memory_use(self, config: Config) -> MemoryUse:
        """For memory estimates."""
        return MemoryUse()

    def moves_rows(self, config: Config, crosses_hosts: bool) -> bool:
        """For estimates: whether the framework's own dispatcher takes tokens to their experts."""
        return config.kernels.stock

    def kernel_use(self, config: Config) -> KernelUse:
        """For `tileweave compile`."""
        return KernelUse()

    @abstractmethod
    def build(self, config: Config, device: "torch.device") -> Trainer:
        """Called on every rank, with the default process group up and torch seeded."""

    def load_model(self, config: Config, folder: Path, device: "torch.device") -> Model:
        """As `build`, with the weights that `Trainer.save` wrote into `folder` under any layout."""
        trainer = self.build(config, device)
        trainer.load(folder)
        return trainer

    def export_class(self, config: Config) -> str:
        """The transformers model type that `export` writes. Raises ValueError if there is none."""
        raise ValueError(f"framework={config.framework.name} cannot export its models")

    def export(self, config: Config, folder: Path, target: Path) -> None:
        """Writes the model in `folder` for transformers. Called in one process, with no group."""
        raise NotImplementedError


@cache
def _registered() -> dict[str, EntryPoint]:
    built_in = {name: EntryPoint(name, value, _GROUP) for name, value in BUILT_IN.items()}
    return built_in | {point.name: point for point in entry_points(group=_GROUP)}


def framework_names() -> list[str]:
    return list(_registered())


@cache
def load_framework(name: str) -> Framework:
    if name not in _registered():
        raise ValueError(f"framework={name!r} is unknown; use one of {framework_names()}")
    return _registered()[name].load()()
