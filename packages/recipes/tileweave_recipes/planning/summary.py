"""The text that `tileweave plan` prints."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any

from tabulate import tabulate

from tileweave_plan import Plan
from tileweave_plan.ascend import AscendMoe, plan_ascend_group, plan_ascend_moe
from tileweave_plan.codec import encode
from tileweave_plan.hardware import Hardware
from tileweave_plan.moe import CollectiveMoe, ParallelMoe, plan_collective_moe
from tileweave_plan.reuse import StorageReuse
from tileweave_plan.simulate import Prediction, simulate, simulate_op_by_op
from tileweave_plan.sizes import ceil_div

PLANNED = "as planned"


def describe_plan(plan: Plan[Any]) -> Iterator[str]:
    tasks = plan.tasks
    yield f"{plan.block} {plan.direction} on {plan.target}, {plan.num_ranks} rank(s)"
    yield "  " + " ".join(_settings(encode(plan.spec)))
    yield ""
    counts = Counter(task.op for task in tasks)
    last = " + 1 terminate" * counts["terminate"]
    yield f"{len(tasks) - counts['terminate']} tasks{last} and {len(plan.events)} events a rank"
    queues = {task.op: queue.name for queue in plan.queues for task in queue.tasks}
    signalled = {(task.op, event) for task in tasks for event in task.signals + task.peer_signals}
    rows = []
    for name in (op.name for op in plan.ops):
        thresholds = sorted({plan.events[event].threshold for op, event in signalled if op == name})
        rows.append([name, queues.get(name), counts[name], ", ".join(map(str, thresholds)) or None])
    header = ["op", "queue", "tasks", "threshold of the events it signals"]
    yield indent(tabulate(rows, header, "plain", missingval="-", disable_numparse=[3]), "  ")


def _settings(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if name == "shape":
            yield from _settings(value)
        elif isinstance(value, int | float | str):
            yield f"{name}={value}"


def describe_reuse(plans: Sequence[Plan[Any]]) -> Iterator[str]:
    reuse = StorageReuse(plans)
    hosts = reuse.hosts()
    without, shared = (f"{size / 2**20:,.1f} MiB" for size in reuse.memory(hosts))
    pairs = ", ".join(f"{name} over {host}" for name, host in hosts.items())
    yield f"Storage reuse: {pairs or 'none is safe'}"
    yield f"  footprint of a rank's buffers at full capacity: {shared} with, {without} without"


def predict(
    plans: Sequence[Plan[Any]], hardware: Hardware, traced: range
) -> dict[str, Prediction | None]:
    """The plan beside its alternatives. None for one that needs more ranks than there are."""
    first = plans[0]
    spec, direction = first.spec, first.direction
    rotated = not isinstance(spec, AscendMoe) or spec.peer_rotation
    # Ranks are alike under rotation, so the others are simulated only to be traced.
    predictions: dict[str, Prediction | None] = {
        PLANNED: simulate(first if rotated and len(traced) == 1 else plans, hardware, traced),
        "op by op": simulate_op_by_op(first if rotated else plans, hardware),
    }
    if isinstance(spec, AscendMoe) and rotated and spec.ep > 1:
        unrotated = replace(spec, peer_rotation=False)
        group = plan_ascend_group(unrotated, direction) if len(plans) == spec.ep else None
        predictions["no peer rotation"] = simulate(group, hardware) if group else None
    if isinstance(spec, AscendMoe) and rotated and direction == "backward":
        plain = plan_ascend_moe(replace(spec, backward_interleave=False), direction)
        predictions["no backward interleave"] = simulate(plain, hardware)
    if isinstance(spec, ParallelMoe):
        chunked = plan_collective_moe(CollectiveMoe.of(spec.shape, spec.num_ranks), direction)
        predictions["collective transport"] = simulate(chunked, hardware)
    return predictions


def describe_hosts(plan: Plan[Any], hardware: Hardware) -> Iterator[str]:
    num_ranks, size = plan.num_ranks, hardware.ranks_per_host
    if not size and num_ranks > 1:
        yield f"The hardware file has no ranks_per_host, so all {num_ranks} ranks share one host."
    elif size and num_ranks > size:
        rate = f"{hardware.network_bytes_per_second / 1e9:g} GB/s a rank"
        yield f"The {num_ranks} ranks lie on {ceil_div(num_ranks, size)} hosts, joined at {rate}."
        if isinstance(plan.spec, ParallelMoe):
            yield (
                f"Transport {plan.spec.transport!r} cannot run across hosts, so a job takes the "
                "collective transport's time; --transport collective shows that plan."
            )


def describe_predictions(
    predictions: Mapping[str, Prediction | None], hardware: Hardware
) -> Iterator[str]:
    planned = predictions[PLANNED]
    assert planned is not None
    yield f"Simulated, not measured: {hardware.name}, at peak rates, with even routing"
    rows = [
        [
            name,
            each.seconds * 1e3,
            each.seconds / planned.seconds,
            *each.utilisation.values(),
            each.exposed_seconds * 1e3,
            each.memory_bytes / 1e9,
        ]
        for name, each in predictions.items()
        if each
    ]
    header = ["", "ms", "vs plan", *(f"{queue} busy" for queue in planned.busy)]
    header += ["exposed comm. ms", "memory traffic GB"]
    formats = ["", ".3f", ".2f", *[".0%"] * len(planned.busy), ".3f", ".2f"]
    yield indent(tabulate(rows, header, "plain", formats), "  ")
    for name in (name for name, each in predictions.items() if not each):
        yield f"  {name:<24}needs every rank, and --simulate_only builds one"
