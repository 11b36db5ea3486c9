"""Lays buffers inside larger ones that are idle, where a plan runs as one launch for each op."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tileweave_plan.model import Plan
from tileweave_plan.sizes import ceil_div
from tileweave_plan.table import launch_order

_ALIGNMENT = 128


class Lodging(NamedTuple):
    host: str
    offset: int


def lodgings(
    plan: Plan[Any], transient: Mapping[str, int], results: Mapping[str, int]
) -> dict[str, Lodging]:
    """A place for each transient buffer, the largest first. One that fits nowhere is its own host.

    Sizes and offsets count values of one dtype. A launch ends before the next begins, so a buffer
    is busy from its first op to its last. A result is written whole, and busy from then on.
    """
    by_name = {op.name: {*op.reads, *op.writes} for op in plan.ops}
    launches, sizes = [by_name[name] for name in launch_order(plan)], {**transient, **results}
    busy = {}
    for name in sizes:
        uses = [turn for turn, buffers in enumerate(launches) if name in buffers]
        busy[name] = {*range(uses[0], len(launches) if name in results else uses[-1] + 1)}
    places = {name: Lodging(name, 0) for name in results}

    def room_for(name: str) -> Lodging:
        for host in dict.fromkeys(place.host for place in places.values()):
            taken = [
                (place.offset, place.offset + sizes[other])
                for other, place in places.items()
                if place.host == host and busy[other] & busy[name]
            ]
            for start in sorted([0, *(ceil_div(end, _ALIGNMENT) * _ALIGNMENT for _, end in taken)]):
                stop = start + sizes[name]
                if stop <= sizes[host] and all(stop <= low or high <= start for low, high in taken):
                    return Lodging(host, start)
        return Lodging(name, 0)

    for name in sorted(transient, key=lambda name: -sizes[name]):
        places[name] = room_for(name)
    return {name: place for name, place in places.items() if name in transient}
