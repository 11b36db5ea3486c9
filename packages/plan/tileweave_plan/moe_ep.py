"""One rank's MoE plans for the push and pull transports, on the `sm90` and `cpu` targets.

A source's rows are its routes in order of global expert, then of route. An owner's rows are those
it receives, in order of local expert, source rank and route; a block is a run of them with one
expert. A segment is the part of an owner's block that one source supplies, and may be empty.

    op                      tile
    publish                 row: a run of tokens, copied to where peers can read them (pull)
    announce, release       peer: who is told that the tokens are there, or no longer needed (pull)
    dispatch, redispatch    row: a block; peer: its owner (push) or the source (pull). One segment.
    combine                 row: one of this rank's blocks; peer: the source. One segment, pushed.
    reduce                  row: a run of tokens
    finish                  ends the pass once no peer reads this rank's memory (pull)

The matmuls and their tiles are those of `tileweave_plan.moe`, over the owner's rows. `returned` and
`returned_dweights` are indexed by the source's rows. The backward sends x again, so that nothing a
backward needs lives in buffers that layers share.

A pass starts after a barrier, with every counter at zero. All ranks put their tasks in the same
order, apart from the peer, and a task comes after its producers on every rank. So the earliest
unfinished task in the group can always run, however few workers each rank has.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from tileweave_plan.builder import PlanBuilder
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.model import Direction, Op, Plan, Tile
from tileweave_plan.moe import (
    MoeSpec,
    MoeSplit,
    SplitMoe,
    group_tiles,
    pipeline,
    token_tiles,
    weight_tiles,
)

OneSided = Literal["push", "pull"]


class ParallelMoe(NamedTuple):
    """The `spec` of a plan made here."""

    shape: MoeSpec
    """The bucket of the group's largest token count, and one rank's experts."""
    split: MoeSplit
    num_ranks: int
    num_rows: int
    """The most rows that a rank receives."""
    transport: OneSided

    @property
    def owner(self) -> SplitMoe:
        """The experts' side of the work: each row received is a token with one route."""
        shape = self.shape
        sizes = (shape.hidden_size, shape.intermediate_size, shape.num_experts)
        return SplitMoe(MoeSpec(self.num_rows, *sizes, 1, shape.dtype), self.split)


@lru_cache(maxsize=PLANS_KEPT)
def plan_parallel_moe(spec: ParallelMoe, direction: Direction, rank: int) -> Plan[ParallelMoe]:
    graph = _Graph(spec, rank)
    ops = graph.forward() if direction == "forward" else graph.backward()
    target = "cpu" if spec.split.block_rows is None else "sm90"
    events, queues = graph.builder.events(), graph.builder.queues()
    return Plan("moe", direction, target, spec, ops, events, queues, rank, spec.num_ranks)


@lru_cache(maxsize=PLANS_KEPT)
def remote_events(plan: Plan[ParallelMoe]) -> frozenset[int]:
    """The events that peers signal. Each rank, this one included, owes an equal share."""
    return frozenset(event for task in plan.tasks for event in task.peer_signals)


class _Graph:
    def __init__(self, spec: ParallelMoe, rank: int) -> None:
        self.builder = PlanBuilder()
        self.spec, self.split, self.owner = spec, spec.split, spec.owner
        self.hidden, self.width = spec.shape.hidden_size, spec.shape.intermediate_size
        self.pulls = spec.transport == "pull"
        self.tokens = token_tiles(SplitMoe(spec.shape, spec.split))
        self.rotation = [(rank + step) % spec.num_ranks for step in range(spec.num_ranks)]
        # A lone worker sends everything first, so that no peer waits for it to compute.
        self.sends_first = spec.split.block_rows is None

    def forward(self) -> tuple[Op, ...]:
        def dispatch(group: int) -> None:
            self.send("dispatch", group, "x_rows[{}]")

        def up_proj(group: int) -> None:
            self.multiply("up_proj", group, self.width, "x_rows[{}]", "a[{}]")

        def down_proj(group: int) -> None:
            self.multiply("down_proj", group, self.hidden, "a[{}]", "results[{}]")

        self.publish()
        if self.sends_first:
            pipeline([dispatch], self.owner)
            pipeline([up_proj, down_proj, self.combine], self.owner)
        else:
            pipeline([dispatch, up_proj, down_proj, self.combine], self.owner)
        self.builder.add("reduce", self.tokens, ["returned"])
        self.release()
        return (
            *self.handshake_ops("x"),
            Op("dispatch", "link", self.sources("x"), ("x_rows",)),
            Op("up_proj", "cube", ("x_rows", "w1"), ("z", "a")),
            Op("down_proj", "cube", ("a", "w2"), ("y_rows",)),
            Op("combine", "link", ("y_rows",), ("returned",)),
            Op("reduce", "vector", ("returned", "weights"), ("y",)),
        )

    def backward(self) -> tuple[Op, ...]:
        add, split = self.builder.add, self.split

        # Where a block may belong to any expert, a weight gradient waits for all of them.
        operands = "operands[{}]" if self.sends_first else "operands"

        def dispatch(group: int) -> None:
            self.send("dispatch", group, "dy_rows[{}]")

        def redispatch(group: int) -> None:
            self.send("redispatch", group, f"x_{operands}")

        def act_grad(group: int) -> None:
            self.multiply("act_grad", group, self.width, "dy_rows[{}]", "dz[{}]", operands)

        def gate_grad(group: int) -> None:
            self.multiply("gate_grad", group, self.hidden, "dz[{}]", "results[{}]")

        def weight_grads(expert: int) -> None:
            ready = operands.format(expert)
            tiles = weight_tiles(expert, 1, self.hidden, self.width, split.w2_grad, split.group)
            add("w2_grad", tiles, [ready])
            tiles = weight_tiles(expert, 2, self.width, self.hidden, split.w1_grad, split.group)
            add("w1_grad", tiles, [ready, f"x_{ready}"])

        self.publish()
        if self.sends_first:
            pipeline([dispatch, redispatch], self.owner)
            pipeline([act_grad, gate_grad, self.combine, weight_grads], self.owner)
        else:
            # x travels first, since the weight gradients follow the last block at once.
            pipeline([dispatch, redispatch, act_grad, gate_grad, self.combine], self.owner)
            for expert in range(self.spec.shape.num_experts):
                weight_grads(expert)
        add("reduce", self.tokens, ["returned"])
        self.release()
        return (
            *self.handshake_ops("dy", "weights", "x"),
            Op("dispatch", "link", self.sources("dy", "weights"), ("dy_rows", "row_weights")),
            Op("redispatch", "link", self.sources("x"), ("x_rows",)),
            Op(
                "act_grad",
                "cube",
                ("dy_rows", "w2", "z", "row_weights"),
                ("dz", "weighted_a", "dweight_parts"),
            ),
            Op("gate_grad", "cube", ("dz", "w1"), ("dx_rows",)),
            Op("combine", "link", ("dx_rows", "dweight_parts"), ("returned", "returned_dweights")),
            Op("w2_grad", "cube", ("dy_rows", "weighted_a"), ("dw2",)),
            Op("w1_grad", "cube", ("x_rows", "dz"), ("dw1",)),
            Op("reduce", "vector", ("returned", "returned_dweights"), ("dx", "dweights")),
        )

    def peer_tiles(self, block: int = 0) -> list[Tile]:
        return [Tile(block, peer=peer) for peer in self.rotation]

    def send(self, op: str, group: int, arrived: str) -> None:
        """Here and in `multiply`, {} in an event's name stands for the block."""
        for block in self.owner.blocks_of(group):
            tiles, event = self.peer_tiles(block), arrived.format(block)
            if self.pulls:
                self.builder.add(op, tiles, ["published"], [event, "pulled"])
            else:
                self.builder.add(op, tiles, peer_signals=[event])

    def multiply(self, op: str, group: int, width: int, waits: str, *signals: str) -> None:
        for tile in group_tiles(self.owner.blocks_of(group), width, getattr(self.split, op)):
            signalled = [name.format(tile.row) for name in signals]
            self.builder.add(op, [tile], [waits.format(tile.row)], signalled)

    def combine(self, group: int) -> None:
        for block in self.owner.blocks_of(group):
            waits = [f"results[{block}]"]
            self.builder.add("combine", self.peer_tiles(block), waits, peer_signals=["returned"])

    def publish(self) -> None:
        if self.pulls:
            self.builder.add("publish", self.tokens, signals=["copied"])
            self.builder.add("announce", self.peer_tiles(), ["copied"], peer_signals=["published"])

    def release(self) -> None:
        if self.pulls:
            self.builder.add("release", self.peer_tiles(), ["pulled"], peer_signals=["released"])
            self.builder.add("finish", [Tile()], ["released"])

    def sources(self, *names: str) -> tuple[str, ...]:
        return tuple(f"published_{name}" for name in names) if self.pulls else names

    def handshake_ops(self, *names: str) -> tuple[Op, ...]:
        if not self.pulls:
            return ()
        signals = (Op(name, "link", (), ()) for name in ("announce", "release", "finish"))
        return (Op("publish", "vector", names, self.sources(*names)), *signals)
