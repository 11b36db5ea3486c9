"""Looks inside the MoE passes: when each task ran, and what it read and wrote."""
