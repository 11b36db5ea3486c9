"""The two kinds of core, and which tasks each one takes."""

from collections.abc import Iterable, Sequence

from tileweave_plan.model import Op, Queue, Task

TARGET = "ascend910b"
DEFAULT_CUBE_CORES = 24
DEFAULT_SPLIT = 128


def core_queues(ops: Sequence[Op], tasks: Iterable[Task], num_cube_cores: int) -> tuple[Queue, ...]:
    """Deals tasks out in the order given. Vector cores also move rows between ranks."""
    cube: list[Task] = []
    vector: list[Task] = []
    queue_of = {op.name: cube if op.unit == "cube" else vector for op in ops}
    for task in tasks:
        queue_of[task.op].append(task)
    return (
        Queue("cube", tuple(cube), num_cube_cores),
        Queue("vector", tuple(vector), 2 * num_cube_cores),
    )
