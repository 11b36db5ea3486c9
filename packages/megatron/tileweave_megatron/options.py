"""The keywords of `with_tileweave`, as the layers receive them."""

from dataclasses import dataclass

from tileweave.backends import load_backend
from tileweave.moe.call import check_options


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    transport: str = "auto"
    shifted: bool = False
    fuse_across_layers: bool = True

    def __post_init__(self) -> None:
        """A misspelt name fails here rather than in the job's first step."""
        check_options(None, transport=self.transport)
        if self.backend != "auto":
            load_backend(self.backend)
