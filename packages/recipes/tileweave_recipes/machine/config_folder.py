"""A user's own config folder. Hydra's reader misses `# @package` after a byte-order mark."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from tileweave_recipes.config import NAME_KEYS
from tileweave_recipes.machine.files import read_text


def register(folder: Path, shipped: Path) -> None:
    """Hands each YAML file to Hydra as an option of the group that its folder names."""
    if not folder.is_dir():
        raise ValueError(f"--config-dir {folder} is not a folder")
    for path in (path for depth in range(4) for path in folder.glob("[!.]*/" * depth + "*.yaml")):
        group = "/".join(path.relative_to(folder).parent.parts)
        config = None
        try:
            config = OmegaConf.load(io.StringIO(text := read_text(path)))
        except (OSError, ValueError, yaml.YAMLError) as error:
            warnings.warn(f"{path} is left out: {error}", stacklevel=1)
        twin = shipped / path.relative_to(folder)
        if twin.exists() and OmegaConf.load(twin) != config:
            raise ValueError(
                f"{path} differs from Tileweave's config of that name, which would be used "
                "in its place; give yours another name"
            )
        if config is None or twin.exists():
            continue
        named = re.search(r"^\s*#\s*@package[ \t]+(\S+)", text, re.MULTILINE)
        package = named[1] if named else "_global_" if group == "recipe" else None
        _keep_names(config, yaml.load(text, yaml.BaseLoader), package or group.replace("/", "."))
        ConfigStore.instance().store(path.stem, config, group or None, package)


def _keep_names(config: Any, written: Any, package: str) -> None:
    """YAML reads `2024.10` as a number and `no` as false. `written` has each value as text."""
    if not isinstance(config, DictConfig):
        return
    for name, value in config.items_ex(resolve=False):
        key = f"{package}.{name!s}".removeprefix("_global_").lstrip(".")
        if key not in NAME_KEYS:
            _keep_names(value, written.get(name, {}), key)
        elif isinstance(value, int | float):
            config[name] = written.get(name, value)
        elif OmegaConf.is_list(value):
            for index, entry in enumerate(value):
                if isinstance(entry, int | float):
                    value[index] = written[name][index]
