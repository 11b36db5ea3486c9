"""Tiny checkpoints in the published quantised layouts, and what their libraries make of them."""

import json
import re

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tileweave_testing.transformers_cases import tiny_model, token_batch

FAMILIES = {
    "mxfp4": "gpt_oss",
    "fp4": "deepseek_v4",
    "fp8": "qwen3_moe",
    "int4": "deepseek_v3",
    "nf4": "mixtral",
    "stacked nf4": "gpt_oss",
}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 16}
SETTINGS = {
    "mxfp4": {"quant_method": "mxfp4"},
    "fp4": {"quant_method": "fp8", "weight_block_size": [8, 8], "expert_dtype": "fp4"},
    "fp8": {"quant_method": "fp8", "weight_block_size": [16, 8]},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    },
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}


def sixteen_bit(family):
    widths = {"intermediate_size": 96}
    widths |= {"moe_intermediate_size": 96} if re.match("qwen|deepseek", family) else {}
    return tiny_model(family, torch.bfloat16, hidden_size=64, initializer_range=0.05, **widths)


def _exponents(*shape):
    return torch.randint(119, 123, shape, dtype=torch.uint8)


def _mxfp4(key, weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": _exponents(*blocks.shape[:3])}


def fp8(key, weight, block=(16, 8)):
    scales = torch.rand([-(-size // n) for size, n in zip(weight.shape, block, strict=True)])
    return {key: (weight * 200).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales / 99 + 0.001}


def _fp4(key, weight):
    rows, width = weight.shape
    if ".experts." in key:
        codes = torch.randint(-128, 128, (rows, width // 2), dtype=torch.int8)
        scales = _exponents(rows, width // 32)
    else:
        codes, scales = fp8(key, weight / 4)[key], _exponents(rows // 8, width // 8)
    return {key: codes, key.replace(".weight", ".scale"): scales.view(torch.float8_e8m0fnu)}


def _int4(key, weight):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scales = weight.unflatten(1, (-1, 16)).abs().amax(2) / 7.5
    scheme = QuantizationScheme(targets=["Linear"], weights=_INT4)
    parts = PackedQuantizationCompressor.compress(
        {"weight": weight, "weight_scale": scales}, scheme
    )
    return {key.replace("weight", name): part for name, part in parts.items()}


def _nf4(key, weight):
    """A matrix gets nested scales. `weight` becomes what bitsandbytes expands."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=weight.dim() == 2)
    weight.copy_(dequantize_4bit(codes, state))
    return {key: codes} | {f"{key}.{k}": v.clone() for k, v in state.as_dict(packed=True).items()}


def write_shards(folder, tensors):
    """Every other key goes to the second file, so that a weight's tensors lie in both."""
    places = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(tensors)}
    for file in {*places.values()}:
        save_file(
            {k: v.contiguous() for k, v in tensors.items() if places[k] == file}, folder / file
        )
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def read_shards(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_checkpoint(folder, kind):
    """Returns the model as the format's own library expands it. Attention's output is quantised
    too, where the published models have that."""
    sixteen_bit(FAMILIES[kind]).save_pretrained(folder)
    dense, tensors = {k: v.clone() for k, v in read_shards(folder).items()}, {}
    quantize = {"mxfp4": _mxfp4, "fp4": _fp4, "fp8": fp8, "int4": _int4}.get(kind, _nf4)
    chosen = r"\.experts\..*(weight|proj)$" + r"|\.(o_proj|wo_b)\.weight" * (kind != "mxfp4")
    torch.manual_seed(0)
    for key, weight in dense.items():
        key = key.removeprefix("model.") if kind == "fp4" else key  # As it is published.
        tensors |= quantize(key, weight) if re.search(chosen, key) else {key: weight}
    (folder / "model.safetensors").unlink()
    write_shards(folder, dense if "nf4" in kind else tensors)
    if "nf4" not in kind:
        edit_config(folder, quantization_config=SETTINGS[kind] | {"dequantize": True})
    expanded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager"
    )
    write_shards(folder, tensors)
    edit_config(folder, quantization_config=SETTINGS.get(kind))
    return expanded


BOTH = ["experts.gate_up_proj", "experts.down_proj"]
LORA = {"r": 3, "lora_alpha": 5, "target_modules": [], "task_type": "CAUSAL_LM"}


def adapted(model, targets=BOTH, **changes):
    torch.manual_seed(1)
    settings = LORA | {"init_lora_weights": False} | changes
    return peft.get_peft_model(model, peft.LoraConfig(target_parameters=targets, **settings))


@torch.no_grad()
def logits(model):
    return model(token_batch(0).to(model.device)).logits.cpu()
