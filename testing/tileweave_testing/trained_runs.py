"""Trains small jobs, and loads and exports them. Stock transformers is the oracle for logits."""

import json
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
import transformers

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes.compose import load_config
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.trained.export import export
from tileweave_recipes.trained.run import Run
from tileweave_recipes.training import loop, losses
from tileweave_testing.megatron_cases import run_ranks
from tileweave_testing.transformers_cases import token_batch

CPU = torch.device("cpu")
SMALL = """train.device=cpu train.tensorboard=false train.steps=3 train.warmup_steps=1
    train.seq_length=12 train.global_batch_size=4 train.validation_batches=2 model.init_std=0.2
    model.hidden_size=24 model.head_dim=8 model.num_kv_heads=2 model.expert_size=16
    model.shared_expert_size=32 model.dense_size=14 model.sinkhorn_iters=3 model.mhc=none"""
LATENT = """model.latent_attention={query_rank:16,key_value_rank:10,rope_dim:4,value_dim:6}
    model.qk_norm=true model.num_layers=3 model.num_dense_layers=1"""
SIGMOID = "model.sigmoid_router={num_groups:4,groups_per_token:2,scale:2.5,bias_rate:0.05} "
SIGMOID += "model.top_k=4"
MEGATRON, DEEPSPEED = "framework=megatron", "framework=deepspeed"
ZERO_3 = f"{DEEPSPEED} framework.autoep=true framework.zero_stage=3"
TP, PP = "layout.ep=1 layout.tp=2", "layout.ep=1 layout.pp=2 train.micro_batch_size=2"
QWEN3 = "model.qk_norm=true model.shared_expert_size=0 model.tie_embeddings=true"
CLASSIC, SHIFTED = "model.mhc=classic", "model.mhc=shifted"
CLAMP, OWN = "model.swiglu_limit=0.5 model.num_dense_layers=1", "tileweave"
ODD_GROUPS = "model.sigmoid_router={num_groups:2,groups_per_token:1,bias_rate:0.05} model.top_k=3"


def _train(rank, configs):
    """At its usual start, mHC keeps the streams so alike that a wrong mix would not show."""
    from megatron.core.transformer.hyper_connection import HyperConnectionModule

    init_weights = HyperConnectionModule._init_weights

    def start_strong(self):
        init_weights(self)
        for alpha, value in [(self.alpha_pre, 1.5), (self.alpha_post, 1), (self.alpha_res, 0.5)]:
            alpha.data.fill_(value)

    with (
        patch.object(HyperConnectionModule, "_init_weights", start_strong),
        patch("tileweave.mhc.module._INITIAL_ALPHA", 1),
    ):
        for folder, config in configs.items():
            loop.train(config, folder)


def train(root, jobs):
    common = f"{SMALL} data.cache_dir={root}/cache"
    configs = {
        root / name: load_config(f"{common} {words}".split()) for name, words in jobs.items()
    }
    run_ranks(next(iter(configs.values())).layout.num_ranks, _train, configs)


def _use(rank, runs):
    results = []
    for run, data in runs:
        with closing(run.load(CPU)) as model:
            loss = losses.validate(run.config, model, data, CPU).mean
            results.append((loss, model.logits(token_batch(0))))
    return results


def use(folders, words=""):
    """Each run's validation loss, and its logits for some tokens."""
    runs = [Run.open(folder, ["train.device=cpu", *words.split()]) for folder in folders]
    runs = [(run, Batches(run.config)) for run in runs]
    return run_ranks(runs[0][0].config.layout.num_ranks, _use, runs)[-1]


def exported(folder):
    export(Run.open(folder, [], loads=False), target := folder.with_name(f"{folder.name}.hf"))
    [kind] = json.loads((target / "config.json").read_text())["architectures"]
    loader = getattr(transformers, kind, transformers.AutoModelForCausalLM)
    model, report = loader.from_pretrained(target, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_usable(root, families):
    """On one rank, whatever the run had."""
    for name, (loss, logits) in zip(families, use([root / name for name in families]), strict=True):
        is_exact = not name.endswith("16")
        logged = read_metrics(root / name)[-1]["validation_loss"]
        assert loss == pytest.approx(logged, abs=1e-5 if is_exact else 1e-2), name
        model, tokens = exported(root / name), token_batch(0)
        assert model.config.model_type == families[name], name
        cache = transformers.DynamicCache(config=model.config)
        in_parts = [model(part, cache=cache).logits for part in tokens.tensor_split([5, 6], 1)]
        for theirs in (model(tokens).logits, torch.cat(in_parts, 1)):
            # In 16 bits, a token that changes its route is far off, so the median token is taken.
            errors = sorted(map(relative_error, theirs.flatten(0, 1), logits.flatten(0, 1)))
            assert errors[-1] < 1e-4 if is_exact else errors[len(errors) // 2] < 0.05, name
        if form := {"classic": "shifted", "shifted": "classic"}.get(
            getattr(model.config, "hc_form", None)
        ):
            other = type(model).from_pretrained(model.name_or_path, hc_form=form)
            assert relative_error(other(tokens).logits, logits) > 0.05, name
            weight = model.model.layers[0].ffn_hc.fn
            assert not torch.equal(weight, weight.bfloat16().float()), f"{name} is rounded"
