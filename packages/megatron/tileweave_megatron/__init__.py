"""Runs a Megatron-Core model's routed experts and mHC through Tileweave."""

from tileweave_megatron.version import check_megatron_version

check_megatron_version()

from tileweave_megatron.swap import with_tileweave  # noqa: E402

__all__ = ["with_tileweave"]
