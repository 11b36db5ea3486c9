"""What a keyword asks for by name and cannot have is refused, before any layer is built."""

import copy
import importlib
from dataclasses import dataclass, fields
from functools import partial

import megatron.core
import pytest
import torch.nn.functional as F
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer

import tileweave_megatron
from tileweave_megatron import settings, with_tileweave
from tileweave_testing.adapters import watch_log
from tileweave_testing.megatron_job import transformer_config
from tileweave_testing.megatron_specs import SPECS, stack_spec

RULES = settings.MEGATRONS_BLOCKS | settings.MEGATRONS_EXPERTS
KEPT = settings.MEGATRONS_DISPATCH | settings.MEGATRONS_MHC | settings.NAMED_DISPATCHER
TABLES = (settings.HONOURED, settings.REPLACED, settings.DEPENDENT, RULES, KEPT)
OURS = {"experts": "tileweave"}


def swap(options=None, **changes):
    """Sets the changes afterwards, since Megatron refuses many of them on a CPU."""
    config = transformer_config()
    spec = SPECS["layer"](config)
    vars(config).update(changes)
    return with_tileweave(spec, config, **options or {})


def test_every_moe_mhc_and_activation_field_is_classified():
    assert settings.unclassified_fields() == []


def test_each_classified_name_is_a_field_and_has_one_class():
    names = [name for table in TABLES for name in table]
    assert len(names) == len(set(names))
    assert set(names) <= {field.name for field in fields(TransformerConfig)}


def test_a_field_newer_than_the_adapter_leaves_everything_once_it_is_set(monkeypatch):
    @dataclass
    class Newer(TransformerConfig):
        moe_novelty: bool = False

    monkeypatch.setattr(settings, "TransformerConfig", Newer)
    assert settings.unclassified_fields() == ["moe_novelty"]
    with watch_log() as log:
        swap(moe_novelty=False), swap(moe_novelty=True)
    assert log[0].endswith("left nothing")
    assert "swapped nothing; left mHC and 1 more (moe_novelty=True: it is newer" in log[1]
    with pytest.raises(ValueError, match=r"moe_novelty=True: .*; set moe_novelty=False"):
        swap(OURS, moe_novelty=True)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("options", [OURS, {"dispatch": "tileweave"}, {"fp8": "blockwise"}])
def test_our_experts_do_not_give_way_when_they_are_named(name, options):
    way_out = f"set {name}=.+, or leave {next(iter(options))}="
    with pytest.raises(ValueError, match=f"- {name}='other': .+; {way_out}"):
        swap(options, **{name: "other"})


def test_all_refusals_come_at_once():
    with pytest.raises(ValueError, match=r"(?s)batch_invariant_mode.*activation_func=mish"):
        swap(OURS, activation_func=F.mish, batch_invariant_mode=True)


@pytest.mark.parametrize("name", settings.MEGATRONS_DISPATCH)
@pytest.mark.parametrize(
    "options", [{"dispatch": "tileweave"}, {"transport": "push"}, {"capacity": 9}]
)
def test_our_dispatch_does_not_give_way_when_it_is_named(name, options):
    with pytest.raises(ValueError, match=f"- {name}='other': .+; leave {next(iter(options))}="):
        swap(options, **{name: "other"})


@pytest.mark.parametrize("name", settings.MEGATRONS_MHC | settings.MEGATRONS_BLOCKS)
def test_mhc_gives_way_to_megatrons_unless_it_is_shifted(name):
    assert swap(**{name: "other"}).module is HyperConnectionTransformerLayer
    with pytest.raises(ValueError, match=f"- {name}='other': .+ not shifted"):
        swap({"shifted": True}, **{name: "other"})


@pytest.mark.parametrize(
    "named", [{"dispatch": "tileweave"}, {"capacity": 9}, {"fp8": "blockwise"}]
)
def test_megatrons_experts_take_none_of_our_experts_keywords(named):
    with pytest.raises(ValueError, match=f"{next(iter(named))}=.* is for Tileweave's experts"):
        swap({"experts": "megatron"} | named)


def test_megatrons_dispatch_has_no_transport():
    with pytest.raises(ValueError, match="transport='pull' is for Tileweave's dispatch"):
        swap({"dispatch": "megatron", "transport": "pull"})


def test_settings_of_the_experts_are_free_without_experts():
    config = transformer_config(num_moe_experts=None, activation_func=F.mish, add_bias_linear=True)
    assert with_tileweave(SPECS["layer"](config), config).module is not TransformerLayer


def test_the_shifted_form_refuses_what_it_cannot_carry():
    with pytest.raises(ValueError, match="set enable_mhc_connections=True"):
        swap({"shifted": True}, enable_mhc_connections=False)
    with pytest.raises(ValueError, match="set overlap_moe_expert_parallel_comm=False"):
        swap({"shifted": True}, overlap_moe_expert_parallel_comm=True)
    with pytest.raises(ValueError, match="set cuda_graph_impl='none'"):
        swap({"shifted": True}, cuda_graph_impl="local")
    config = transformer_config()
    with pytest.raises(ValueError, match="set mhc_learned_output_contract=False"):
        with_tileweave(stack_spec(config), config, shifted=True)


@pytest.mark.parametrize(
    "keyword", ["experts", "dispatch", "backend", "transport", "capacity", "timeout"]
)
def test_a_wrong_keyword(keyword):
    with pytest.raises((ValueError, TypeError), match=f"{keyword}.*'warp'"):
        swap({keyword: "warp"})


def test_arguments_of_the_wrong_kind():
    config = transformer_config()
    spec = SPECS["layer"](config)
    with pytest.raises(TypeError, match="spec is a TransformerConfig"):
        with_tileweave(config, spec)
    with pytest.raises(TypeError, match="config is a NoneType"):
        with_tileweave(spec)
    with pytest.raises(TypeError, match="spec builds SequentialMLP"):
        with_tileweave(ModuleSpec(SequentialMLP), config)
    with pytest.raises(ValueError, match="nothing to swap"):
        swap(num_moe_experts=None, enable_mhc_connections=False)


@pytest.mark.parametrize("parent", [TransformerLayer, MoELayer, SequentialMLP, RowParallelLinear])
def test_a_users_subclass_is_not_dropped(parent):
    config = transformer_config()
    spec = copy.deepcopy(SPECS["layer"](config))
    custom, mlp = type("Custom", (parent,), {}), spec.submodules.mlp
    if parent is TransformerLayer:
        spec.module = custom
    elif parent is MoELayer:
        spec.submodules.mlp = partial(custom, **mlp.keywords)
    elif parent is SequentialMLP:
        mlp.keywords["submodules"].experts = custom
    else:
        mlp.keywords["submodules"].experts.keywords["submodules"].linear_fc2 = custom
    lost = "is Custom, whose own behaviour would be lost"
    with pytest.raises(ValueError, match=lost):
        with_tileweave(spec, config, **OURS)
    if parent is not TransformerLayer:
        with watch_log() as log:
            assert with_tileweave(spec, config).submodules.mlp is spec.submodules.mlp
        assert log[0].startswith("WARNING tileweave_megatron swapped mHC; left a MoE layer")
        assert lost in log[0]


def test_another_version_of_megatron(monkeypatch):
    monkeypatch.setattr(megatron.core, "__version__", "0.16.1")
    with pytest.raises(ImportError, match=r"0\.21, and 0\.16\.1 is installed: pip install"):
        importlib.reload(tileweave_megatron)
