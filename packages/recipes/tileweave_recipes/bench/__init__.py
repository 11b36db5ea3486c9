"""Benchmarks: Tileweave beside its peers, in one run."""
