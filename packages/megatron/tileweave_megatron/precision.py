"""Which layers' routed experts run in FP8."""

from dataclasses import dataclass

from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

from tileweave_megatron.options import Options


def recipe_of(config: TransformerConfig, options: Options) -> str | None:
    """The `fp8` of the layers that the config does not keep in BF16."""
    is_blockwise = config.fp8 == "e4m3" and config.fp8_recipe == "blockwise"
    is_changed = config.fp8_recipe_attrs or config.fp4 or config.quant_recipe or config.use_kitchen
    return options.fp8 or ("blockwise" if is_blockwise and not is_changed else None)


def unfollowed(config: TransformerConfig, options: Options) -> list[str]:
    """The settings that ask for quantised experts in vain."""
    if recipe_of(config, options):
        return []
    formats = [
        f"{name}={getattr(config, name)!r} with {name}_recipe={getattr(recipe, 'value', recipe)!r}"
        for name, recipe in (("fp8", config.fp8_recipe), ("fp4", config.fp4_recipe))
        if getattr(config, name)
    ]
    others = ["fp8_recipe_attrs"] * bool(config.fp8) + ["quant_recipe", "use_kitchen"]
    return formats + [name for name in others if getattr(config, name)]


@dataclass(eq=False, repr=False)
class Precision:
    """One MoE layer's. Megatron numbers a layer only after it has built it."""

    recipe: str | None
    layer: MoELayer | None = None

    @property
    def fp8(self) -> str | None:
        """Megatron keeps no multi-token prediction layer in BF16."""
        layer = self.layer
        if not self.recipe or layer is None or layer.layer_number is None or layer.is_mtp_layer:
            return self.recipe
        stays = is_first_last_bf16_layer(layer.config, layer.layer_number - 1)
        return None if stays else self.recipe
