"""Moves routed rows between the ranks of an expert-parallel group."""

from tileweave.transports.choice import unavailable

__all__ = ["unavailable"]
