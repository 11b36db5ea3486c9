"""The tile table's format, and the rule that reads it."""

import json
from pathlib import Path

import pytest

import tileweave
from tileweave_kernels.triton.tile_table import (
    KINDS,
    OpTile,
    built_in_table,
    kind_of,
    mhc_run,
    read_table,
    tiling_for,
    write_table,
)
from tileweave_plan.moe import MoeSpec

VERSION_1 = Path(__file__).parent / "formats" / "tiles-v1.json"
NARROW = MoeSpec(8192, 2048, 768, 128, 8)


@pytest.mark.parametrize(
    ("spec", "arch", "kind"),
    [
        (MoeSpec(4096, 7168, 2048, 8, 8), 90, "wide"),
        (NARROW, 90, "narrow"),
        (MoeSpec(32768, 1536, 256, 128, 8), 90, "fine"),
        (MoeSpec(512, 2048, 768, 128, 8), 90, "small"),
        (MoeSpec(16, 64, 32, 4, 2), 90, "fine"),
        (NARROW, 80, "portable"),
        (NARROW, 100, "portable"),
        (MoeSpec(8192, 2048, 768, 128, 8, "float32"), 90, "float32"),
        (MoeSpec(8192, 2048, 768, 128, 8, fp8="blockwise"), 90, "fp8"),
        (MoeSpec(8192, 2048, 768, 128, 8, fp8="blockwise"), 89, "fp8_portable"),
    ],
)
def test_rule(spec, arch, kind):
    assert kind_of(spec, arch) == kind


def test_the_built_in_table_is_whole_and_survives_a_round_trip(tmp_path):
    assert tuple(built_in_table()) == KINDS
    write_table(tmp_path / "tiles.json", built_in_table(), "a test")
    assert read_table(tmp_path / "tiles.json").kinds == built_in_table()


@pytest.mark.parametrize(("version", "run"), [(1, 64), (2, 128), (3, 64)])
def test_a_stored_table_replaces_only_its_own_kinds(version, run):
    tileweave.use_tile_table(VERSION_1.with_name(f"tiles-v{version}.json"))
    try:
        assert (mhc_run(90), mhc_run(80)) == (run, 64)
        assert tiling_for(NARROW, 90).up_proj == OpTile(128, 64, 3, 4, 1, 64, False)
        assert tiling_for(NARROW, 90).lag == 24
        assert tiling_for(NARROW, 90).hoist == (version < 3)
        assert tiling_for(NARROW, 80) == built_in_table()["portable"]
    finally:
        tileweave.use_tile_table(None)
    assert tiling_for(NARROW, 90) == built_in_table()["narrow"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 4', "its version is 4"),
        ('"version": 1', '"version": 2, "mhc_run": 96', "mhc_run is 96"),
        ('"narrow"', '"thin"', "the kind 'thin'"),
        ('"narrow"', '"fp8"', "fp8.up_proj.columns is 128"),
        ('"lag"', '"delay"', "narrow needs the keys"),
        ('"block_rows": 128', '"block_rows": 100', "narrow.block_rows is 100"),
        ('"block_rows": 128', '"block_rows": 128.0', "narrow.block_rows is 128.0"),
        ('"copies": []', '"copies": [], "hoist": 0', "narrow.hoist is 0"),
        ('"warps": 4', '"warps": 3', "narrow.up_proj.warps is 3"),
        ('"warps": 4', '"wraps": 4', "wraps"),
        ('"copies": []', '"copies": ["z"]', "narrow.copies"),
        ('"kinds": {', '"kinds": [', "Expecting"),
    ],
)
def test_a_bad_table_is_refused_with_the_reason(tmp_path, old, new, message):
    path = tmp_path / "tiles.json"
    path.write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"the tile table {path} cannot be used: .*{message}"):
        tileweave.use_tile_table(path)


def test_a_missing_or_foreign_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        tileweave.use_tile_table(tmp_path / "none.json")
    (tmp_path / "list.json").write_text(json.dumps([1]))
    with pytest.raises(ValueError, match="not a JSON object"):
        tileweave.use_tile_table(tmp_path / "list.json")
