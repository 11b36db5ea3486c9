"""Cuts the MoE and mHC blocks into tile-level tasks and orders them. Needs no tensor library."""

from tileweave_plan.builder import PlanBuilder
from tileweave_plan.cache import token_bucket
from tileweave_plan.model import Direction, Event, Op, Plan, Queue, Task, Tile

__all__ = [
    "Direction",
    "Event",
    "Op",
    "Plan",
    "PlanBuilder",
    "Queue",
    "Task",
    "Tile",
    "token_bucket",
]
