"""Runs a Megatron-Core model's routed experts and mHC through Tileweave."""

from megatron.core import __version__ as _installed

from tileweave_adapters.version import check_version

check_version("Megatron-Core", _installed, "0.21", "megatron-core==0.21.*")

from tileweave_megatron.swap import with_tileweave  # noqa: E402

__all__ = ["with_tileweave"]
