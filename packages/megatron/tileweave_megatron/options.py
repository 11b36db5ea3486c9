"""The keywords of `with_tileweave`, as the layers receive them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    transport: str = "auto"
    shifted: bool = False
    fuse_across_layers: bool = True
