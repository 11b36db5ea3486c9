"""Writes a trained model and its tokenizer as a Hugging Face folder."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tileweave_recipes.data import tokenizers
from tileweave_recipes.machine import devices
from tileweave_recipes.machine.versions import missing_extra
from tileweave_recipes.planning.estimate import estimate, format_bytes
from tileweave_recipes.trained.run import Run
from tileweave_recipes.trainers import load_framework
from tileweave_recipes.training.checkpoints import naming_failure


def export(run: Run, target: Path) -> str:
    config, target = run.config, target.expanduser().absolute()
    if obstacle := missing_extra("transformers", "transformers"):
        raise ValueError(obstacle)
    framework = load_framework(config.framework.name)
    framework.export_class(config)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} exists, and is not an empty folder; name a new one")
    run.require_tokenizer()
    if (size := estimate(config).weight_bytes) > (memory := devices.total_memory("cpu")):
        raise ValueError(
            f"the weights need {format_bytes(size)} of memory, and this machine has "
            f"{format_bytes(memory)}"
        )
    run.verify()
    home = target if target.is_dir() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(".partial", ".", home) as scratch,
        naming_failure("export", run.checkpoint, probe=home),
    ):
        (partial := Path(scratch, "model")).mkdir()
        framework.export(config, run.folder, partial)
        (tokenizer := tokenizers.for_transformers(config.data.tokenizer)).save_pretrained(partial)
        if not config.model.pretrained:
            _name_special_tokens(partial, tokenizer)
        target.mkdir(exist_ok=True)
        # Until the config has moved, transformers does not take the folder for a model.
        for path in sorted(partial.iterdir(), key=lambda path: path.name == "config.json"):
            if path.suffix == ".safetensors":  # They are written for their owner alone.
                shutil.copymode(partial / "config.json", path)
            path.rename(target / path.name)
    [kind] = json.loads((target / "config.json").read_bytes())["architectures"]
    return f"wrote {run.checkpoint.name} to {target}, for transformers.{kind}"


def _name_special_tokens(folder: Path, tokenizer: Any) -> None:
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | ids, indent=2) + "\n")
