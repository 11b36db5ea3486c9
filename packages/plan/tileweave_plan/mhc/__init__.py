"""The mHC boundary: its graph, and its plans for the `sm90`, `native` and `cpu` targets."""

from tileweave_plan.mhc.schedule import mhc_ops, plan_mhc, schedule_mhc

__all__ = ["mhc_ops", "plan_mhc", "schedule_mhc"]
