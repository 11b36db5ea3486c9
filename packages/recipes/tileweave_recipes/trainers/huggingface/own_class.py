"""The class for models that transformers lacks, whose code an export carries with it."""

import json
import shutil
from pathlib import Path

MODEL_TYPE = "tileweave"
CODE = Path(__file__).with_name("modeling_tileweave.py")


def register() -> None:
    """The Auto classes of this process then use our copy of the code, and never a folder's."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from tileweave_recipes.trainers.huggingface import modeling_tileweave as own

    AutoConfig.register(MODEL_TYPE, own.TileweaveConfig, exist_ok=True)
    AutoModelForCausalLM.register(own.TileweaveConfig, own.TileweaveForCausalLM, exist_ok=True)


def attach_code(folder: Path) -> None:
    """Lets transformers load a saved model of this class by itself. Others stay as they are."""
    config = json.loads(path.read_bytes()) if (path := folder / "config.json").exists() else {}
    if config.get("model_type") == MODEL_TYPE:
        shutil.copyfile(CODE, folder / CODE.name)
        config["auto_map"] = {
            f"Auto{kind}": f"{CODE.stem}.Tileweave{kind.replace('ModelFor', 'For')}"
            for kind in ("Config", "Model", "ModelForCausalLM")
        }
        path.write_text(json.dumps(config, indent=2) + "\n")
