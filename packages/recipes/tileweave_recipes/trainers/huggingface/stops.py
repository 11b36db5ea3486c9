"""The tokens at which a Hugging Face folder's model stops generating."""

import json
from collections.abc import Collection
from pathlib import Path

_FILE = "generation_config.json"


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else [*ids]


def add_stops(folder: Path, stops: Collection[int]) -> None:
    """An adapter's folder has no generation config, and stays as it is."""
    if not (path := folder / _FILE).exists():
        return
    settings = json.loads(path.read_bytes())
    known = as_list(settings.get("eos_token_id"))
    if new := sorted({*stops} - {*known}):
        # With this mark, transformers would take the model config's stop in place of these.
        settings.pop("_from_model_config", None)
        settings["eos_token_id"] = known + new if known or new[1:] else new[0]
        path.write_text(json.dumps(settings, indent=2) + "\n")
