"""Which part of which buffer each task reads and writes, for every kind of plan."""

from collections.abc import Callable
from typing import Any

from tileweave_plan.ascend.footprints import AscendGeometry
from tileweave_plan.ascend.moe import AscendMoe
from tileweave_plan.footprints import Geometry
from tileweave_plan.mhc.footprints import MhcGeometry
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.model import Plan
from tileweave_plan.moe import ParallelMoe, SplitMoe
from tileweave_plan.moe.chunks import ChunkedGeometry, ChunkedMoe, CollectiveGeometry, CollectiveMoe
from tileweave_plan.moe.footprints import MoeGeometry

GEOMETRIES: dict[type, Callable[[Plan[Any]], Geometry]] = {
    AscendMoe: AscendGeometry,
    MhcSpec: MhcGeometry,
    SplitMoe: MoeGeometry,
    ParallelMoe: MoeGeometry,
    CollectiveMoe: CollectiveGeometry,
    ChunkedMoe: ChunkedGeometry,
}
"""By the type of `Plan.spec`."""


def geometry_of(plan: Plan[Any]) -> Geometry:
    kind = type(plan.spec)
    if kind not in GEOMETRIES:
        known = sorted(spec.__name__ for spec in GEOMETRIES)
        raise TypeError(f"the plan's spec is a {kind.__name__}; footprints exist for {known}")
    return GEOMETRIES[kind](plan)
