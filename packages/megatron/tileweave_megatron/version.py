"""Refuses a Megatron-Core whose layers the adapter was not written against."""

SUPPORTED = "0.21"


def check_megatron_version() -> None:
    advice = f"pip install 'megatron-core=={SUPPORTED}.*'"
    try:
        from megatron.core import __version__ as installed
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("megatron"):
            raise
        raise ImportError(f"tileweave_megatron needs Megatron-Core: {advice}") from error
    if installed.split(".")[:2] != SUPPORTED.split("."):
        raise ImportError(
            f"tileweave_megatron supports Megatron-Core {SUPPORTED}, and {installed} is "
            f"installed: {advice} (it needs Python 3.12 or newer)"
        )
