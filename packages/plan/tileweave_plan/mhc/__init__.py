"""The mHC boundary's plans. Its graph is `tileweave_plan.mhc_graph`."""

from tileweave_plan.mhc.schedule import has_lean_plan, mhc_ops, plan_mhc, schedule_mhc

__all__ = ["has_lean_plan", "mhc_ops", "plan_mhc", "schedule_mhc"]
