"""The keywords of `with_tileweave`, as the layers receive them."""

from dataclasses import dataclass

from tileweave_adapters.options import MoeKeywords

_CHOICES = ("auto", "tileweave", "megatron")


@dataclass(frozen=True)
class Options(MoeKeywords):
    shifted: bool = False
    fuse_across_layers: bool = True
    dispatch: str = "auto"
    stack_experts: bool = True
    experts: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        for part, own in (("dispatch", self.own_dispatch), ("experts", self.own_experts)):
            if (choice := getattr(self, part)) not in _CHOICES:
                raise ValueError(f"{part}={choice!r} is unknown; use one of {_CHOICES}")
            if choice == "megatron" and own:
                raise ValueError(
                    f"{own} is for Tileweave's {part}; leave it or {part}='megatron' out"
                )

    @property
    def own_dispatch(self) -> str | None:
        """The keyword, if any, that asks for Tileweave's dispatch by name."""
        for name, usual in (("transport", "auto"), ("capacity", None)):
            if getattr(self, name) != usual:
                return f"{name}={getattr(self, name)!r}"
        return "dispatch='tileweave'" if self.dispatch == "tileweave" else None

    @property
    def own_experts(self) -> str | None:
        """The keyword, if any, that asks for Tileweave's experts by name."""
        if self.experts == "tileweave":
            return "experts='tileweave'"
        return f"fp8={self.fp8!r}" if self.fp8 else self.own_dispatch
