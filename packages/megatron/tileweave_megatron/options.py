"""The keywords of `with_tileweave`, as the layers receive them."""

from dataclasses import dataclass

from tileweave_adapters.options import MoeKeywords

_DISPATCHES = ("auto", "tileweave", "megatron")


@dataclass(frozen=True)
class Options(MoeKeywords):
    shifted: bool = False
    fuse_across_layers: bool = True
    dispatch: str = "auto"
    stack_experts: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dispatch not in _DISPATCHES:
            raise ValueError(f"dispatch={self.dispatch!r} is unknown; use one of {_DISPATCHES}")
        if self.dispatch == "megatron" and (own := self.own_dispatch):
            raise ValueError(
                f"{own} is for Tileweave's dispatch; leave it or dispatch='megatron' out"
            )

    @property
    def own_dispatch(self) -> str | None:
        """The keyword, if any, that asks for Tileweave's dispatch by name."""
        for name, usual in (("transport", "auto"), ("capacity", None)):
            if getattr(self, name) != usual:
                return f"{name}={getattr(self, name)!r}"
        return "dispatch='tileweave'" if self.dispatch == "tileweave" else None
