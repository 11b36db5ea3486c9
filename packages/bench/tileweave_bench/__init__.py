"""Benchmarks, their peers, and the qualification of the kernels on a device."""
