"""Where the Hydra configs are, and how they become a typed `Config`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig

from tileweave_recipes.config import Config
from tileweave_recipes.trainers import BUILT_IN, framework_names, load_framework

CONFIG_NAME = "train"


def config_dir() -> Path:
    """`configs/` lies inside this package in a wheel, and at the root of a checkout."""
    package = Path(__file__).resolve().parent
    packaged = package / "configs"
    return packaged if packaged.is_dir() else package.parents[2] / "configs"


def register_schemas() -> None:
    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    for name in framework_names():
        try:
            settings = load_framework(name).settings(name=name)
        except ImportError as error:
            warnings.warn(f"framework={name} is left out: {error}", stacklevel=1)
            continue
        if name in BUILT_IN:  # Its file in configs/framework extends this.
            store.store(name=f"{name}_schema", node=settings)
        else:
            store.store(group="framework", name=name, node=settings)


def for_hydra(overrides: Sequence[str]) -> list[str]:
    """Spells overrides that mean one clear thing in the way that Hydra needs."""
    words = list(map(_quote_if_needed, overrides))
    # Hydra cannot set a key inside a value that is null.
    sizes_attention = any(word.lstrip("+").startswith("model.latent_attention") for word in words)
    if sizes_attention and not any(word.startswith("attention=") for word in words):
        words.append("attention=latent")
    return words


def _quote_if_needed(override: str) -> str:
    """Hydra's grammar has no bare form for file names such as `Köln (1).txt`."""
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        key, _, value = override.partition("=")
        if value and not value.startswith(("'", '"', "[", "{")):
            return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return override


def compose(overrides: Sequence[str]) -> DictConfig:
    register_schemas()
    with hydra.initialize_config_dir(str(config_dir()), version_base="1.3"):
        return hydra.compose(CONFIG_NAME, for_hydra(overrides))


def load_config(overrides: Sequence[str] = ()) -> Config:
    """The checked config that `tileweave train OVERRIDES` would run here."""
    from tileweave_recipes.training.preflight import Machine, prepare

    return prepare(compose(overrides), Machine())
