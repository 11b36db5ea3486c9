"""Lets Hydra read YAML files as editors save them."""

import io
import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.errors import ConfigCompositionException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from tileweave_recipes.machine.files import read_text

_PREAMBLE = re.compile(r"(\s*([#%].*|---))*")


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own misses `# @package` after a byte-order mark, `---` or another comment.

    Hydra lets only a class of this name stand for `file://`.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            return super().load_config(config_path)
        try:
            text = read_text(path)
            preamble = _PREAMBLE.match(text)
            packages = re.findall(r"#\s*@package[ \t]+(\S+)", preamble[0] if preamble else "")
            stream = io.StringIO(text)
            stream.name = path.name
            config = OmegaConf.load(stream)
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise ConfigCompositionException(f"cannot read {path}: {error}") from None
        # A recipe sets keys of other groups, and has none of its own.
        default = "_global_" if Path(config_path).parent == Path("recipe") else None
        header = {"package": packages[0] if packages else default}
        return ConfigResult(self.provider, f"file://{self.path}", config, header)


def register() -> None:
    SourcesRegistry.instance().types["file"] = FileConfigSource
