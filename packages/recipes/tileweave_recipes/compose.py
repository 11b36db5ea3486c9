"""Where the Hydra configs are, and how they become a typed `Config`."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from tileweave_plan.hardware import Hardware, load_hardware
from tileweave_recipes.config import NAME_KEYS, Config
from tileweave_recipes.machine import config_folder
from tileweave_recipes.trainers import BUILT_IN, framework_names, load_framework

CONFIG_NAME = "train"
FOLDER_RESOLVER = "job_folder"  # From a job's place in a sweep to its folder's number.

_OPTIONAL_PARTS = {
    "model.latent_attention": ("attention", "latent"),
    "model.sigmoid_router": ("router", "sigmoid"),
    "model.deepseek_v4": ("attention", "deepseek-v4"),
}
_QUOTED = r"""'[^']*'|"[^"]*\""""
_LIST = rf"\[(?>{_QUOTED}|[^\]])*\]"


def config_dir() -> Path:
    """`configs/` lies inside this package in a wheel, and at the root of a checkout."""
    package = Path(__file__).resolve().parent
    packaged = package / "configs"
    return packaged if packaged.is_dir() else package.parents[2] / "configs"


def find_hardware(name: str) -> Hardware:
    shipped = {path.stem: path for path in (config_dir() / "hardware").glob("*.toml")}
    if name not in shipped and not Path(name).is_file():
        raise ValueError(f"--hardware {name} is no file, and none of {sorted(shipped)}")
    return load_hardware(shipped.get(name, name))


def register_schemas() -> None:
    OmegaConf.register_new_resolver(FOLDER_RESOLVER, lambda job: job, replace=True)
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


def for_hydra(overrides: Sequence[str], sweeps: bool = False) -> list[str]:
    """Spells overrides that mean one clear thing in the way that Hydra needs."""
    words = [_quote_if_needed(word, sweeps) for word in overrides]
    # Hydra cannot set a key inside a value that is null.
    for key, (group, option) in _OPTIONAL_PARTS.items():
        is_set = any(word.lstrip("+").startswith(key) for word in words)
        if is_set and not any(word.startswith(f"{group}=") for word in words):
            words.append(f"{group}={option}")
    return words


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_if_needed(override: str, sweeps: bool) -> str:
    """Hydra's grammar has no bare form for file names such as `Köln (1).txt`."""
    key, _, value = override.partition("=")
    is_name = key.lstrip("+") in NAME_KEYS
    if is_name and override == f"{key}=":
        raise ValueError(f"{key} is empty, as an unset shell variable leaves it; give it a name")
    try:
        parsed = OverridesParser.create().parse_override(override).value()
        values = parsed.list if isinstance(parsed, ChoiceSweep) and parsed.simple_form else [parsed]
        if not (is_name and any(isinstance(one, int | float | list | dict) for one in values)):
            return override
    except HydraException:
        if not value or (not is_name and value.startswith(("'", '"', "[", "{"))):
            return override
    parts = _split(value) if sweeps and not key.startswith("hydra.") else [value]
    return f"{key}=" + ",".join(_quote_name(part, key.endswith("data.path")) for part in parts)


def _split(value: str) -> list[str]:
    return re.findall(rf"\s*(?:{_QUOTED}|{_LIST})\s*(?=,|$)|[^,]+", value)


def _quote_name(text: str, may_be_list: bool = False) -> str:
    if may_be_list and re.fullmatch(_LIST, text) and not os.path.exists(text):
        return f"[{','.join(_quote_name(item.strip()) for item in _split(text[1:-1]))}]"
    return text if re.fullmatch(f"null|{_QUOTED}", text) else quote(text)


def compose(overrides: Sequence[str], folder: Path | None = None) -> DictConfig:
    """`folder` is the user's own config folder."""
    if folder:
        config_folder.register(folder, config_dir())
    register_schemas()
    with hydra.initialize_config_dir(str(config_dir()), version_base="1.3"):
        return hydra.compose(CONFIG_NAME, for_hydra(overrides))


def load_config(overrides: Sequence[str] = ()) -> Config:
    """The checked config that `tileweave train OVERRIDES` would run here."""
    from tileweave_recipes.training.preflight import Machine, prepare

    return prepare(compose(overrides), Machine())
