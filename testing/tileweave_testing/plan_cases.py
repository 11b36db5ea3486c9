"""Small plans of every kind, and ways to damage them."""

from dataclasses import replace

from tileweave_plan.ascend import AscendMoe, plan_ascend_group, plan_ascend_mhc
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.moe import (
    Activation,
    Addition,
    CollectiveMoe,
    Extent,
    MoeSpec,
    MoeSplit,
    ParallelMoe,
    cpu_split,
    plan_collective_moe,
    plan_moe,
    plan_parallel_moe,
)

DIRECTIONS = ("forward", "backward")
SMALL_ASCEND = AscendMoe(10, 8, 6, num_experts=4, top_k=2, ep=2, num_cube_cores=2, split=4)
SHAPE = MoeSpec(16, 24, 12, num_experts=2, top_k=2, dtype="float32")
LORA = replace(
    SHAPE,
    activation=Activation(interleaved=True),
    gate_up=Addition(True, 70, 2.0),
    down=Addition(True, 2),
)
FP8 = replace(SHAPE, fp8="blockwise")
COPIES = frozenset({"x_rows", "dy_rows", "x_rows_again"})
BLOCKS = MoeSplit(16, 8, 16, 8, 16, Extent(8, 16), Extent(16, 8), 8, lag=1, group=2, copies=COPIES)


def every_kind(direction):
    """The plans of all ranks, by a name for their kind."""
    mhc = MhcSpec(32, 64, token_tile=16)
    kinds = {
        "ascend moe": plan_ascend_group(SMALL_ASCEND, direction),
        "ascend mhc": [plan_ascend_mhc(mhc, direction, 2)],
        "native mhc": [plan_mhc(mhc, direction, "native")],
        "collective": [
            plan_collective_moe(CollectiveMoe(SHAPE, 2, 3), direction, r) for r in (0, 1)
        ],
    }
    for target, split in (("cpu", cpu_split(SHAPE)), ("sm90", BLOCKS)):
        kinds[f"{target} moe"] = [plan_moe(SHAPE, split, direction)]
        kinds[f"{target} mhc"] = [plan_mhc(mhc, direction, target)]
        for transport in ("push", "pull"):
            spec = ParallelMoe(SHAPE, split, 2, 40, transport)
            kinds[f"{target} {transport}"] = [plan_parallel_moe(spec, direction, r) for r in (0, 1)]
    kinds["sm90 lora"] = [plan_moe(LORA, BLOCKS, direction)]
    kinds["sm90 fp8"] = [plan_moe(FP8, BLOCKS, direction)]
    return kinds


def find(plan, op, **tile):
    """The queue and position of the first task of `op` on such a tile."""
    return next(
        (index, position)
        for index, queue in enumerate(plan.queues)
        for position, task in enumerate(queue.tasks)
        if task.op == op and tile.items() <= task.tile._asdict().items()
    )


def edit_queue(plan, index, edit):
    tasks = list(plan.queues[index].tasks)
    edit(tasks)
    queues = list(plan.queues)
    queues[index] = replace(queues[index], tasks=tuple(tasks))
    return replace(plan, queues=tuple(queues))


def change_task(plan, place, **fields):
    index, position = place
    task = plan.queues[index].tasks[position]._replace(**fields)
    return edit_queue(plan, index, lambda tasks: tasks.__setitem__(position, task))


def swap_tasks(plan, first, second):
    def swap(tasks):
        tasks[first[1]], tasks[second[1]] = tasks[second[1]], tasks[first[1]]

    return edit_queue(plan, first[0], swap)


def shift_threshold(plan, name, by):
    events = [e._replace(threshold=e.threshold + by * (e.name == name)) for e in plan.events]
    return replace(plan, events=tuple(events))


def with_plan(plans, plan):
    return [plan if other.rank == plan.rank else other for other in plans]
