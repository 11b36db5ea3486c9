"""Where the Hydra configs are, and how they become a typed `Config`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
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


def compose(overrides: Sequence[str]) -> DictConfig:
    register_schemas()
    with hydra.initialize_config_dir(str(config_dir()), version_base="1.3"):
        return hydra.compose(CONFIG_NAME, list(overrides))


def load_config(overrides: Sequence[str] = ()) -> Config:
    """The checked config that `tileweave train OVERRIDES` would run here."""
    from tileweave_recipes.preflight import Machine, prepare

    return prepare(compose(overrides), Machine())
