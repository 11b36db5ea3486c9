"""Writes a trained model and its tokenizer as a Hugging Face folder."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tileweave_recipes.data import tokenizers
from tileweave_recipes.machine import devices
from tileweave_recipes.machine.versions import missing_extra
from tileweave_recipes.planning.estimate import estimate, format_bytes
from tileweave_recipes.trained.run import Run
from tileweave_recipes.trainers import load_framework
from tileweave_recipes.trainers.huggingface.original import Original
from tileweave_recipes.trainers.huggingface.own_class import CODE, attach_code
from tileweave_recipes.trainers.huggingface.stops import add_stops
from tileweave_recipes.training.checkpoints import explain_failure
from tileweave_recipes.training.folder import lock_folder

_SCRATCH = ".export.partial"
_MOVING = "moving.txt"  # In the scratch folder: the names that may have left it.
_SAMPLE = "A sample, with 1234 in Köln.\n\n  The end"

_logger = logging.getLogger(__name__)


def export(run: Run, target: Path) -> str:
    config, target = run.config, target.expanduser().absolute()
    if reason := missing_extra("transformers", "transformers"):
        raise ValueError(reason)
    framework = load_framework(config.framework.name)
    framework.export_class(config)
    _find_leftovers(target)
    run.require_tokenizer()
    if (size := estimate(config).weight_bytes) > (memory := devices.total_memory("cpu")):
        raise ValueError(
            f"the weights need {format_bytes(size)} of memory, and this machine has "
            f"{format_bytes(memory)}"
        )
    run.verify()
    with _filling(target) as partial, explain_failure("export", run.checkpoint, probe=target):
        framework.export(config, run.folder, partial)
        attach_code(partial)
        # transformers' default for the experts, `grouped_mm`, needs rows of whole 16-byte words.
        if config.model.hidden_size % 8 or config.model.expert_size % 8:
            _update(partial / "config.json", {"experts_implementation": "eager"})
        (tokenizer := tokenizers.for_transformers(config.data.tokenizer)).save_pretrained(partial)
        if not config.model.pretrained:
            _name_special_tokens(partial, tokenizer)
        elif run.source and not run.state.pretrained:
            _complete_old_export(partial, run.source)
        if tokenizers.load(str(partial)).encode(_SAMPLE) != tokenizer.encode(_SAMPLE):
            _logger.warning(
                "AutoTokenizer forces another class on this type of model, which gives other ids; "
                "load the tokenizer with %s",
                type(tokenizer).__name__,
            )
        add_stops(partial, run.taught_stops())
    if (target / CODE.name).exists():
        return f"wrote {run.checkpoint.name} to {target}; load it with trust_remote_code=True"
    kind = json.loads((target / "config.json").read_bytes())["architectures"][0]
    return f"wrote {run.checkpoint.name} to {target}, for transformers.{kind}"


def _find_leftovers(target: Path) -> list[Path]:
    """What a killed export has left in the folder. Anything else in it is refused."""
    if not target.exists():
        return []
    if target.is_dir():
        own = {path.name for path in target.glob(".*.partial") if path.is_dir()}
        with suppress(FileNotFoundError):
            own.update((target / _SCRATCH / _MOVING).read_text("utf-8").split("\n"))
        if all(path.name in own for path in target.iterdir()):
            return sorted(target.iterdir(), key=lambda path: path.name == _SCRATCH)
    raise ValueError(f"{target} exists, and is not an empty folder; name a new one")


@contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """Yields a folder whose files then move into `target`, which may be a mount point."""

    def clear() -> None:
        for path in _find_leftovers(target):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    is_new, partial = not target.exists(), target / _SCRATCH / "model"
    with lock_folder(target, "FOLDER"):
        clear()
        try:
            partial.mkdir(parents=True)
            yield partial
            # Until the config has moved, transformers does not take the folder for a model.
            paths = sorted(partial.iterdir(), key=lambda path: path.name == "config.json")
            (partial.parent / _MOVING).write_text("\n".join(path.name for path in paths), "utf-8")
            for path in paths:
                if path.suffix == ".safetensors":  # They are written for their owner alone.
                    shutil.copymode(partial / "config.json", path)
                path.rename(target / path.name)
        except BaseException:
            clear()
            if is_new:
                target.rmdir()
            raise
        shutil.rmtree(partial.parent)


def _complete_old_export(folder: Path, name: str) -> None:
    """Before version 3, a checkpoint had only the tensors of the model's text part."""
    try:
        original = Original(name)
    except (ValueError, OSError):
        _logger.warning("%s is gone, so the export has only what the checkpoint holds", name)
        return
    trained = Original(str(folder))
    if trained.tensors.keys() < original.tensors.keys() and not original.is_quantised:
        for path in [*folder.glob("model*.safetensors*")]:
            path.unlink()  # They stay mapped.
        original.write_over(
            trained.tensors, folder, json.loads(trained.files["config.json"])["dtype"]
        )


def _name_special_tokens(folder: Path, tokenizer: Any) -> None:
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
    for path in (folder / "config.json", folder / "generation_config.json"):
        _update(path, ids)


def _update(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | settings, indent=2) + "\n")
