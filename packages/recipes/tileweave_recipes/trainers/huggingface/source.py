"""The model that `model.pretrained` names: its config, class, files and weights.

Every job imports this module, so it imports transformers only when it is asked for something.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tileweave_recipes.machine.files import find_broken_json
from tileweave_recipes.machine.versions import missing_extra
from tileweave_recipes.trainers.huggingface import own_class

_GENERATORS = ("ForCausalLM", "ForConditionalGeneration")


def read_config(name: str) -> Any:
    """The whole of it. `get_text_config()` gives the language model's."""
    if reason := missing_extra("transformers", "transformers"):
        raise ValueError(f"model.pretrained cannot be loaded: {reason}")
    from transformers import AutoConfig, PreTrainedConfig

    try:
        if PreTrainedConfig.get_config_dict(name)[0].get("model_type") == own_class.MODEL_TYPE:
            own_class.register()
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"model.pretrained={name} needs code of its own, which Tileweave never runs; "
                "name a model that transformers has a class for"
            ) from None
        raise ValueError(
            f"model.pretrained={name} is not a Hugging Face model's name or folder: "
            f"{find_broken_json(Path(name)) or error}"
        ) from error


def read_generation_config(name: str) -> Any:
    from transformers import GenerationConfig

    if find_file(name, "generation_config.json"):
        return GenerationConfig.from_pretrained(name)
    return GenerationConfig.from_model_config(read_config(name))


def model_class(name: str, text_only: bool = False) -> Any:
    """The class that it was published as, or with `text_only` that of `AutoModelForCausalLM`."""
    import transformers

    config = read_config(name)
    named = [getattr(transformers, kind, None) for kind in config.architectures or ()]
    published = [kind for kind in named if kind and kind.__name__.endswith(_GENERATORS)]
    mappings = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    causal, multimodal = ([m[type(config)]] if type(config) in m else [] for m in mappings)
    if named and named[0] and not published and not causal:
        multimodal = []
    if not (kinds := causal + published if text_only else published + multimodal + causal):
        raise ValueError(
            f"model.pretrained={name} is a {config.model_type} model, which does not predict the "
            "next token; name a language model"
        )
    return kinds[0]


def _config_for(kind: Any, name: str) -> Any:
    config = read_config(name)
    return config if isinstance(config, kind.config_class) else config.get_text_config()


def build_on_meta(name: str, text_only: bool = False) -> Any:
    import torch

    kind = model_class(name, text_only)
    with torch.device("meta"):
        return kind(_config_for(kind, name))


def load_model(name: str, dtype: str, text_only: bool = False, quantize: str | None = None) -> Any:
    """With transformers' own layers. Quantised experts are packed, so those cannot run it yet."""
    import torch

    from tileweave_transformers.packed.loading import load

    kind = model_class(name, text_only)
    with loading(name):
        return load(name, quantize, kind, {"dtype": getattr(torch, dtype)})


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Around `tileweave_transformers.packed`, whose errors do not name the model."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"model.pretrained={name} cannot be loaded: {error}") from error


def language_model(model: Any) -> Any:
    """The part that takes tokens and gives logits. Only Qwen3-Omni's is not the whole."""
    return getattr(model, "thinker", model)


def text_modules(model: Any) -> dict[str, Any]:
    """By name, without those that only images or sound reach."""
    modules, language = dict(model.named_modules()), language_model(model)
    if model.config.get_text_config() is model.config:
        return modules
    parts = (
        language.get_decoder(),
        language.get_input_embeddings(),
        language.get_output_embeddings(),
    )
    reached = {module for part in parts if part is not None for module in part.modules()}
    return {name: module for name, module in modules.items() if module in reached}


def matching_names(key: str, pattern: str, names: list[str], kind: str, example: int) -> list[str]:
    """Those that the setting `key` finds. If there is none, the error shows `names[example]`."""
    try:
        chosen = [*filter(re.compile(pattern).search, names)]
    except re.error as error:
        raise ValueError(f"{key}={pattern} is not a regular expression: {error}") from error
    if not chosen:
        raise ValueError(f"{key}={pattern} matches no {kind}; names look like {names[example]}")
    return chosen


def find_file(name: str, file: str) -> Path | None:
    from transformers.utils import cached_file

    found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def weight_files(name: str) -> list[Path]:
    """A model of the hub is downloaded."""
    for file in ("model.safetensors", "pytorch_model.bin"):
        if whole := find_file(name, file):
            return [whole]
        if index := find_file(name, f"{file}.index.json"):
            shards = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
            found = {shard: find_file(name, shard) for shard in shards}
            if absent := [shard for shard, path in found.items() if not path]:
                raise ValueError(f"model.pretrained={name} lacks its file {absent[0]}")
            return [path for path in found.values() if path]
    raise ValueError(f"model.pretrained={name} has no model.safetensors, and no index of shards")
