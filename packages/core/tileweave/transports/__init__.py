"""Moves rows and signals between the ranks of a group."""

from tileweave.transports.choice import unavailable

__all__ = ["unavailable"]
