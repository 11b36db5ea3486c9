"""The mHC boundary as a graph of steps, and how a target groups those steps into ops."""

from dataclasses import dataclass
from typing import NamedTuple

from tileweave_plan.model import Direction, Op, check_direction


@dataclass(frozen=True)
class MhcSpec:
    """Everything about a call that shapes its plan. `num_tokens` is a bucket, not an exact count.

    A boundary that `opens` a chain has no sublayer to finish. One that `closes` it has none to
    prepare: it yields the streams, and in the shifted form their weighted sum.
    """

    num_tokens: int
    hidden_size: int
    num_streams: int = 4
    shifted: bool = False
    norm: bool = True
    opens: bool = False
    closes: bool = False
    dtype: str = "bfloat16"
    token_tile: int | None = None

    @property
    def num_logits(self) -> int:
        return self.num_streams * (self.num_streams + 2)

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def has_wide_tiles(self) -> bool:
        """Whether a GPU has the registers for its largest tiles of the streams."""
        return self.dtype == "bfloat16" and self.num_streams <= 4

    @property
    def has_block_input(self) -> bool:
        return self.shifted or not self.closes


@dataclass(frozen=True)
class MhcOp(Op):
    """Steps that one task runs back to back, on `rows` tokens and `columns` of the hidden size.

    `rows` is None for an op on parameters, which has no token axis. Where several tasks add into
    one value, each has its own partial sum and the reader adds them up in a fixed order.
    """

    steps: tuple[str, ...]
    rows: int | None
    columns: int


class Step(NamedTuple):
    reads: tuple[str, ...]
    writes: tuple[str, ...]


_CUBE_STEPS = frozenset({"projection", "phi_grad", "projection_grad"})
_PREVIOUS = ("previous_output", "residual", "previous_post_mix", "previous_residual_mix")


def mhc_graph(spec: MhcSpec, direction: Direction) -> dict[str, Step]:
    """The steps that `spec` needs, by name, in a topological order."""
    check_direction(direction)
    streams = "residual" if spec.opens else "new_residual"
    pre = "previous_pre_mix" if spec.shifted else "pre_mix"
    steps = _forward(streams, pre) if direction == "forward" else _backward(spec, streams, pre)
    unused = set()
    if spec.dtype != "bfloat16":
        unused |= {"pack_phi"}
    if spec.opens:
        unused |= {"post_mix"}
    if spec.closes:
        unused |= {"pack_phi", "projection", "mapping", "pre_grad", "mapping_grad", "phi_grad"}
        unused |= {"projection_grad", "parameter_sum"}
    if spec.shifted:
        unused |= {"pre_grad"}
    if not spec.has_block_input:
        unused |= {"input_mix", "input_mix_grad"}
    if not spec.norm:
        unused |= {"rms_norm", "norm_grad", "overlap_sum"}
    if spec.opens and not spec.shifted:
        unused |= {"mix_sum"}
    return {name: step for name, step in steps.items() if name not in unused}


def _forward(streams: str, pre: str) -> dict[str, Step]:
    return {
        "pack_phi": Step(("phi",), ("packed_phi",)),
        "post_mix": Step(_PREVIOUS, ("new_residual",)),
        "projection": Step((streams, "phi", "packed_phi"), ("projected", "square_sum")),
        "mapping": Step(
            ("projected", "square_sum", "alpha", "bias"), ("pre_mix", "post_mix", "residual_mix")
        ),
        "input_mix": Step((streams, pre), ("block_input",)),
        "rms_norm": Step(("block_input", "norm_weight"), ("block_input", "norm_scale")),
    }


def _backward(spec: MhcSpec, streams: str, pre: str) -> dict[str, Step]:
    block = ("grad_block_input", streams, pre, "norm_weight", "norm_scale")
    mixes = ("grad_pre_mix", "grad_post_mix", "grad_residual_mix")
    previous = ("grad_previous_pre_mix", "grad_previous_post_mix", "grad_previous_residual_mix")
    return {
        "pack_phi": Step(("phi",), ("packed_phi",)),
        "pre_grad": Step(block, ("pre_sums",)),
        "mapping_grad": Step(
            (*mixes, "pre_sums", "projected", "square_sum", "alpha", "bias"),
            ("grad_projected", "stream_gain", "alpha_sums", "bias_sums"),
        ),
        "norm_grad": Step(block, ("overlap_sums", "norm_weight_sums")),
        "overlap_sum": Step(("overlap_sums",), ("overlap",)),
        "phi_grad": Step((streams, "grad_projected"), ("phi_sums",)),
        "projection_grad": Step(
            (streams, "grad_projected", "stream_gain", "phi", "packed_phi"), ("grad_streams",)
        ),
        "input_mix_grad": Step(
            (*block, "overlap", "grad_streams"),
            ("grad_streams", "pre_sums") if spec.shifted else ("grad_streams",),
        ),
        "post_mix_grad": Step(
            ("grad_streams", "grad_new_residual", *_PREVIOUS),
            ("grad_previous_output", "grad_residual", "post_sums", "residual_mix_sums"),
        ),
        "mix_sum": Step(("pre_sums", "post_sums", "residual_mix_sums"), previous),
        "parameter_sum": Step(
            ("phi_sums", "alpha_sums", "bias_sums", "norm_weight_sums"),
            ("grad_phi", "grad_alpha", "grad_bias", "grad_norm_weight"),
        ),
    }


class Group(NamedTuple):
    """A target's wish for one op: the steps to fuse, and the size of a task."""

    name: str
    steps: tuple[str, ...]
    rows: int | None
    columns: int


def fuse(spec: MhcSpec, direction: Direction, groups: list[Group]) -> tuple[MhcOp, ...]:
    """One op for each group, less the steps, and then the groups, that this pass does not have."""
    graph = mhc_graph(spec, direction)
    ops = []
    for name, wanted, rows, columns in groups:
        steps = tuple(step for step in wanted if step in graph)
        reads: dict[str, None] = {}
        writes: dict[str, None] = {}
        for step in steps:
            reads |= {buffer: None for buffer in graph[step].reads if buffer not in writes}
            writes |= dict.fromkeys(graph[step].writes)
        if steps:
            cube = not _CUBE_STEPS.isdisjoint(steps)
            ops.append(
                MhcOp(
                    name, "cube" if cube else "vector", (*reads,), (*writes,), steps, rows, columns
                )
            )
    return tuple(ops)
