"""Quantised checkpoints load with the values of each format's own library, or are refused."""

import copy
import json
import os

import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from tileweave import Packed
from tileweave_testing.published_models import SOURCES, tiny_published
from tileweave_testing.quantised_checkpoints import (
    FAMILIES,
    SETTINGS,
    edit_config,
    fp8,
    read_shards,
    sixteen_bit,
    write_shards,
)
from tileweave_testing.transformers_cases import token_batch
from tileweave_transformers import from_pretrained
from tileweave_transformers.experts import is_transposed
from tileweave_transformers.packed import nf4
from tileweave_transformers.packed.stacks import stacks_of


def assert_same_bits(model, expanded):
    ours, theirs = model.state_dict(), expanded.state_dict()
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        tensor = tensor.dequantize() if isinstance(tensor, Packed) else tensor
        assert tensor.dtype == theirs[key].dtype, key
        bits = (t.flatten().contiguous().view(torch.uint8) for t in (tensor, theirs[key]))
        assert torch.equal(*bits), key


def by_bitsandbytes(stack, **how):
    return dequantize_4bit(*quantize_4bit(stack.contiguous(), quant_type="nf4", **how))


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_weight_has_its_librarys_bits(checkpoint, kind, calls):
    folder, expanded = checkpoint(kind)
    model = from_pretrained(folder)
    assert_same_bits(model, expanded)
    stacks = stacks_of(model).values()
    assert all(isinstance(stack, Packed) and not stack.requires_grad for stack in stacks)
    assert model(token_batch(0)).logits.isfinite().all()
    assert calls.count("mega_moe") == len(stacks) / 2 > 0
    assert model.name_or_path == str(folder)


@pytest.mark.parametrize("kind", ["mxfp4", "fp8"])
def test_loading_expands_no_expert(checkpoint, kind, monkeypatch):
    shapes, honest = [], Packed.__getitem__
    monkeypatch.setattr(Packed, "__getitem__", lambda p, e: shapes.append(p.shape) or honest(p, e))
    folder, _ = checkpoint(kind)
    from_pretrained(folder)
    assert shapes == [(1, 64, 32)] * 2 * (kind == "fp8")  # Attention's outputs.


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "gpt_oss", "llama4_text"])
def test_a_16_bit_checkpoint_is_packed_as_bitsandbytes_would(tmp_path, family):
    (expanded := sixteen_bit(family)).save_pretrained(tmp_path, max_shard_size="100KB")
    for name, stack in stacks_of(expanded).items():
        is_turned = is_transposed(expanded.get_submodule(name.rpartition(".")[0]))
        by_inputs = stack.data.mT if is_turned else stack.data
        by_inputs.copy_(by_bitsandbytes(by_inputs))
    assert_same_bits(from_pretrained(tmp_path, quantize="nf4"), expanded)
    assert not any(isinstance(w, Packed) for w in from_pretrained(tmp_path).parameters())


@pytest.mark.full
@pytest.mark.parametrize("name", SOURCES)
def test_every_published_model_can_be_packed(tmp_path, name):
    (stock := tiny_published(name)).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, quantize="nf4", model_class=type(stock))
    assert stacks_of(model)
    for key, stack in stacks_of(model).items():
        weight = stock.get_parameter(key)
        assert 0 < (stack.dequantize() - weight).norm() < 0.15 * weight.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "how",
    [{}, {"compress_statistics": True}, {"blocksize": 256, "quant_storage": torch.bfloat16}],
    ids=["plain", "nested", "stored as BF16"],
)
def test_nf4_is_decoded_as_bitsandbytes_does(dtype, how):
    stack = torch.randn(3, 96, 160, generator=torch.Generator().manual_seed(0)).to(dtype)
    stack[0, :2] = 0
    codes, state = quantize_4bit(stack, quant_type="nf4", **how)
    packed = nf4.from_bitsandbytes(codes, state.as_dict(packed=True)).to(dtype)
    assert torch.equal(packed.dequantize(), dequantize_4bit(codes, state))
    assert torch.equal(nf4.quantize(stack).dequantize(), by_bitsandbytes(stack))


def test_fp8_blocks_may_be_cut_short_by_a_matrixs_end(tmp_path):
    """transformers takes a block's size from the shapes, and so misreads these."""
    sixteen_bit("qwen3_moe").save_pretrained(tmp_path)
    dense, tensors = {k: v.clone() for k, v in read_shards(tmp_path).items()}, {}
    for key, weight in dense.items():
        tensors |= (parts := fp8(key, weight, (64, 40)) if "_proj" in key else {key: weight})
        if len(parts) == 2:
            scales = torch.kron(parts[f"{key}_scale_inv"], torch.ones(64, 40))
            dense[key] = parts[key].float() * scales[: len(weight), : weight.shape[1]]
    (tmp_path / "model.safetensors").unlink()
    write_shards(tmp_path, dense)
    expanded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    write_shards(tmp_path, tensors)
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [64, 40]}
    )
    assert_same_bits(from_pretrained(tmp_path), expanded)


def test_keywords_reach_transformers_and_apply(checkpoint):
    folder, _ = checkpoint("mxfp4")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    edit_config(folder, dtype=None)
    assert from_pretrained(folder).dtype == torch.bfloat16
    keywords = {"dtype": "float32", "device_map": "cpu", "attn_implementation": "eager"}
    model = from_pretrained(
        folder.parent, subfolder=folder.name, backend="torch", swiglu_limit=3.0, **keywords
    )
    experts = model.model.layers[0].mlp.experts
    assert (experts.down_proj.dtype, experts._tileweave.keywords.backend) == (
        torch.float32,
        "torch",
    )
    assert (model.config.swiglu_limit, model.generation_config.eos_token_id) == (3, [5, 7])
    assert from_pretrained(folder, device_map="auto").device.type in ("cpu", "cuda")


def test_files_may_be_deleted_or_overwritten_after_loading(checkpoint):
    folder, expanded = checkpoint("mxfp4")
    model = from_pretrained(folder)
    for file in folder.glob("*.safetensors"):
        file.write_bytes(b"")
    assert_same_bits(model, expanded)


GATE = "model.layers.1.mlp.experts.2.gate_proj.weight"
DOWN, W1 = (
    "model.layers.1.mlp.experts.down_proj",
    "model.layers.0.block_sparse_moe.experts.1.w1.weight",
)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("mxfp4", {f"{DOWN}_scales": None}, f"{DOWN} lacks its {DOWN}_scales"),
        ("mxfp4", {f"{DOWN}_blocks": None}, f"no weights for {DOWN}"),
        ("mxfp4", {f"{DOWN}_scales": lambda t: t[:, 1:]}, f"{DOWN} is damaged.* must be"),
        ("mxfp4", {f"{DOWN}_scales": lambda t: t.fill_(255)}, "a scale that is not finite"),
        ("mxfp4", {f"{DOWN}_bias": lambda t: t[1:]}, rf"{DOWN}_bias has shape \(3, 64\)"),
        ("mxfp4", {"lm_head.weight": None}, "no weights for lm_head.weight"),
        ("fp8", {f"{GATE}_scale_inv": None}, f"{GATE} lacks its {GATE}_scale_inv"),
        ("fp8", {GATE: None}, "lacks a matrix of expert 2 for model.layers.1.mlp.experts.gate_up"),
        ("fp8", {GATE: lambda t: t.bfloat16()}, f"{GATE} is damaged.*torch.bfloat16"),
        ("fp8", {GATE: lambda t: t[:-2]}, f"{GATE} differs from"),
        ("fp8", {GATE: lambda t: t.bfloat16(), f"{GATE}_scale_inv": None}, "of its stack is not"),
        ("int4", {f"{GATE}_zero_point": lambda _: torch.ones(12, 4).int()}, "asymmetric"),
        ("int4", {f"{GATE}_g_idx": lambda _: torch.arange(64) % 4}, "activation order"),
        ("int4", {f"{GATE}_shape": lambda t: t - 1}, r"weight_shape is \[95, 63\]"),
        ("int4", {f"{GATE}_scale": lambda t: t[:, ::2]}, r"blocks of \(1, 16\)"),
        ("nf4", {f"{W1}.{nf4.STATE}nf4": None}, f"{W1} is in U8 and has no scales"),
        ("nf4", {f"{W1}.{nf4.STATE}nf4": lambda t: t[:-3]}, f"{W1} is damaged"),
        ("nf4", {f"{W1}.quant_map": lambda t: -t}, "not NF4's table"),
        ("nf4", {f"{W1}.nested_absmax": None}, f"lacks its {W1}.nested_absmax"),
        ("nf4", {W1: lambda t: t[1:]}, "bytes are not whole rows"),
    ],
)
def test_a_damaged_weight_is_named(checkpoint, kind, changes, message):
    folder, _ = checkpoint(kind)
    tensors = {key: tensor.clone() for key, tensor in read_shards(folder).items()}
    for key, change in changes.items():
        old = tensors.pop(key, None)
        tensors |= {key: change(old)} if change else {}
    write_shards(folder, tensors)
    with pytest.raises(ValueError, match=f"{kind} cannot be loaded: .*{message}"):
        from_pretrained(folder)


SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("file", "size", "message"),
    [
        (SHARD, None, f"{SHARD} is missing"),
        (SHARD, 0, f"{SHARD} is cut short"),
        (SHARD, 30000, f"{SHARD} is cut short"),
        (INDEX, 50, f"{INDEX} is not an index"),
        (INDEX, None, "no model.safetensors"),
    ],
)
def test_a_damaged_file_is_named(checkpoint, file, size, message):
    folder, _ = checkpoint("fp8")
    os.remove(folder / file) if size is None else os.truncate(folder / file, size)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def int4_with(**changes):
    settings = copy.deepcopy(SETTINGS["int4"])
    settings["config_groups"]["group_0"]["weights"] |= changes
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quant_method='awq'"),
        ({"quant_method": "fp8", "weight_block_size": None}, "no weight_block_size"),
        (SETTINGS["nf4"] | {"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type='fp4'"),
        (SETTINGS["nf4"] | {"load_in_8bit": True}, "load_in_8bit=True"),
        (SETTINGS["int4"] | {"format": "nvfp4-pack-quantized"}, "format='nvfp4"),
        (SETTINGS["int4"] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (int4_with(symmetric=False), "symmetric=False"),
        (int4_with(actorder="group"), "actorder='group'"),
        (int4_with(num_bits=8), "num_bits=8"),
        (None, "lacks a matrix of expert 0|no weights for"),
    ],
)
def test_a_scheme_that_cannot_be_read_is_named(checkpoint, settings, message):
    folder, _ = checkpoint("int4")
    edit_config(folder, quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"quantize": "int8"}, "quantize='int8' is unknown"),
        ({"quantize": "nf4"}, "already quantised, by mxfp4"),
        ({"quantization_config": transformers.Mxfp4Config()}, "quantization_config is not taken"),
        ({"trust_remote_code": True}, "runs no code"),
        ({"weights_only": False}, "could run code"),
        ({"backend": "nativ"}, "backend='nativ'"),
        ({"fp8": "blockwise"}, "is packed, which fp8='blockwise'"),
        ({"tp_plan": "auto"}, "cannot shard packed experts"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "offload_experts=True"),
        ({"device_map": "auto", "offload_experts": True}, "name one device"),
        ({"num_local_experts": 2}, r"has shape \(4,"),
    ],
)
def test_a_bad_keyword(checkpoint, keywords, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(checkpoint("mxfp4")[0], **keywords)


def test_a_checkpoints_own_code_is_never_run(checkpoint, tmp_path):
    folder, _ = checkpoint("fp8")
    (folder / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (folder / file).write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert type(from_pretrained(folder)) is transformers.Qwen3MoeForCausalLM
    edit_config(folder, model_type="own")
    with pytest.raises(ValueError, match="needs code of its own"):
        from_pretrained(folder)
    assert not (tmp_path / "ran").exists()
