"""The keywords of `with_tileweave`, as the layers receive them."""

from dataclasses import dataclass

from tileweave_adapters.options import MoeKeywords


@dataclass(frozen=True)
class Options(MoeKeywords):
    shifted: bool = False
    fuse_across_layers: bool = True
