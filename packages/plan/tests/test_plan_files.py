"""Exported files: their records, their round trip, and a reader under fuzzing."""

import json
import random
import struct
import zlib
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import pytest

from tileweave_plan import export
from tileweave_plan.ascend import AscendMoe, plan_ascend_group, plan_ascend_moe
from tileweave_plan.ascend.tiling import matmul_record, tiling_files
from tileweave_plan.export import export_plans, load_plans
from tileweave_plan.hardware import load_hardware
from tileweave_plan.moe import (
    Activation,
    CollectiveMoe,
    MoeSpec,
    cpu_split,
    plan_collective_moe,
    plan_moe,
)
from tileweave_plan.moe.packing import Packing
from tileweave_plan.plan_file import PlanFileError, dump_plan, load_plan, parse_plan
from tileweave_plan.simulate import simulate
from tileweave_plan.verify import verify
from tileweave_testing.plan_cases import DIRECTIONS, SMALL_ASCEND, every_kind

ROUNDS = 150
PLAN = plan_ascend_moe(SMALL_ASCEND, "backward", 1)
HARDWARE = load_hardware(Path(__file__).parents[3] / "configs/hardware/cpu.toml")
DATA = dump_plan(PLAN)


def contents(plan):
    return [getattr(plan, field.name) for field in fields(plan)]


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_kind_of_plan_loads_back(tmp_path, direction):
    for kind, plans in every_kind(direction).items():
        export_plans(plans, tmp_path / kind)
        loaded = load_plans(tmp_path / kind)
        assert list(map(contents, loaded)) == list(map(contents, plans))
        verify(loaded)


def test_a_version_1_file_still_loads():
    assert contents(load_plan(Path(__file__).parent / "formats/plan_v1.bin")) == contents(PLAN)


def test_an_mhc_plan_for_a_target_that_is_gone_still_loads():
    plan = load_plan(Path(__file__).parent / "formats/lean_mhc_v1.bin")
    verify(plan)
    assert plan.target == "sm90_lean"
    assert simulate(plan, HARDWARE).seconds > 0


def test_a_version_2_file_keeps_its_activation():
    spec = MoeSpec(16, 4, 2, 1, 1, activation=Activation(limit=7.5))
    plan = plan_moe(spec, cpu_split(spec), "forward")
    assert contents(load_plan(Path(__file__).parent / "formats/plan_v2.bin")) == contents(plan)


def test_a_version_3_file_keeps_its_quantised_experts():
    spec = MoeSpec(16, 32, 32, 1, 1, packings=(Packing("mxfp4", 1, 32), None))
    plan = plan_moe(spec, cpu_split(spec), "forward")
    assert struct.unpack_from("<I", dump_plan(plan), 8) == (3,)
    assert contents(load_plan(Path(__file__).parent / "formats/plan_v3.bin")) == contents(plan)


def test_collective_plans_of_both_versions_load_and_verify():
    stored = Path(__file__).parent / "formats"
    old = load_plan(stored / "collective_v1.bin")
    verify([old, replace(old, rank=1)])
    assert contents(parse_plan(dump_plan(old))) == contents(old)
    with pytest.raises(ValueError, match="version 1 has no shape"):
        simulate(old, HARDWARE)
    plan = plan_collective_moe(CollectiveMoe(MoeSpec(16, 24, 12, 2, 2), 2, 3), "backward")
    assert contents(load_plan(stored / "collective_v2.bin")) == contents(plan)


def test_counters_and_workspace_are_sparse_zeros(tmp_path):
    export_plans(plan_ascend_group(SMALL_ASCEND, "forward"), tmp_path)
    assert (tmp_path / "all_event_counters.bin").read_bytes() == bytes(4096)
    status = (tmp_path / "gmm_workspace.bin").stat()
    assert status.st_size == 256 * 2**20
    assert status.st_blocks < 64
    export_plans(
        plan_ascend_group(replace(SMALL_ASCEND, num_experts=300, ep=1), "forward"), tmp_path
    )
    assert (tmp_path / "all_event_counters.bin").read_bytes() == bytes(4 * 1201)
    assert len(load_plans(tmp_path)) == 1


@pytest.mark.parametrize(
    ("op", "layout", "m", "n", "k"),
    [
        ("up_proj", "EIO", 4096, 2000, 7168),
        ("down_proj", "EOI", 4096, 7168, 1000),
        ("act_grad", "EIO", 4096, 1000, 7168),
        ("gate_grad", "EIO", 4096, 7168, 2000),
        ("w1_grad", "EIO", 7168, 2000, 4096),
        ("w1_grad", "EOI", 2000, 7168, 4096),
        ("w2_grad", "EIO", 1000, 7168, 4096),
        ("w2_grad", "EOI", 7168, 1000, 4096),
    ],
)
def test_matmul_records(op, layout, m, n, k):
    spec = AscendMoe(intermediate_size=1000, num_cube_cores=20, layout=layout)
    expected = [0] * 504
    expected[0:2], expected[7:10], expected[14], expected[290] = (8, 20), (1, 1, 1), m, n
    lists = (2, m, 2**32 - 1) if op.startswith("w") else (0, 2**32 - 1, k)
    expected[10], expected[34], expected[162] = lists
    expected[418:433] = 20, m, n, k, k, m, 256, k, 128, 256, 64, 8, 8, 1, 1
    expected[437:451] = 393216, 131072, 0, 1, 1, 1, 1, 4, 4, 0, 0, 2, 2, 1
    assert list(struct.unpack("<504I", matmul_record(spec, op))) == expected
    files = tiling_files(spec, "forward") | tiling_files(spec, "backward")
    assert files[f"{op}_tiling.bin"] == matmul_record(spec, op) * 20


@pytest.mark.parametrize(
    ("direction", "op", "columns"), [("forward", "swiglu", 512), ("backward", "swiglu_grad", 256)]
)
def test_swiglu_records(direction, op, columns):
    record = struct.pack("<IIQQII", 1, 1, 64, 2048, 19, columns).ljust(80, b"\0")
    assert tiling_files(AscendMoe(split=64), direction)[f"{op}_tiling.bin"] == record * 49


def test_every_truncation_is_refused():
    for size in range(len(DATA)):
        with pytest.raises(PlanFileError, match="truncated"):
            parse_plan(DATA[:size])


def test_every_changed_byte_is_refused():
    generator = random.Random(0)
    for position in range(len(DATA)):
        data = bytearray(DATA)
        data[position] ^= generator.randrange(1, 256)
        with pytest.raises(PlanFileError):
            parse_plan(bytes(data))
    with pytest.raises(PlanFileError, match="checksum"):
        parse_plan(DATA + b"\0")


def test_a_newer_or_foreign_file_says_so(tmp_path):
    with pytest.raises(PlanFileError, match=r"version 4, newer .* upgrade"):
        parse_plan(sealed(DATA[:8] + struct.pack("<I", 4) + DATA[12:-4]))
    (tmp_path / "other.bin").write_bytes(bytes(100))
    with pytest.raises(PlanFileError, match=r"other\.bin: this is not a Tileweave plan"):
        load_plan(tmp_path / "other.bin")


def mutate(value, generator):
    """Replaces one node of a JSON value."""
    if isinstance(value, (dict, list)) and value and generator.random() < 0.85:
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate(value[key], generator)
        return value
    return generator.choice([None, True, -1, 0, 1, 3, 2**31, 2**70, 0.5, "", "x", "x_rows", [], {}])


def refusal_or_verdict(plans, data):
    """Anything but a clear refusal from the reader or the verifier fails the test."""
    try:
        plan = parse_plan(sealed(data))
    except PlanFileError:
        return "refused"
    with suppress(ValueError):
        verify(group := [plan, *plans[1:]])
        simulate(group, HARDWARE)
    return "loaded"


@pytest.mark.parametrize("kind", ["ascend moe", "ascend mhc", "sm90 moe", "cpu pull", "collective"])
def test_damage_behind_a_valid_checksum(kind):
    plans, generator = every_kind("backward")[kind], random.Random(0)
    body = dump_plan(plans[0])[:-4]
    middle = 24 + struct.unpack_from("<I", body, 12)[0]
    outcomes = set()
    for _ in range(ROUNDS):
        header = json.dumps(mutate(json.loads(body[24:middle]), generator)).encode()
        prefix = body[:12] + struct.pack("<I", len(header)) + body[16:24]
        outcomes.add(refusal_or_verdict(plans, prefix + header + body[middle:]))
        data = bytearray(body)
        data[generator.randrange(middle, len(data))] = generator.choice([0, 1, 2, 255])
        outcomes.add(refusal_or_verdict(plans, bytes(data)))
    assert outcomes == {"refused", "loaded"}


def test_a_folder_with_a_missing_or_foreign_rank(tmp_path):
    export_plans(plan_ascend_group(SMALL_ASCEND, "forward"), tmp_path)
    second = tmp_path / "runtime_config_input_rank_1.bin"
    second.write_bytes(DATA)
    with pytest.raises(PlanFileError, match="another export"):
        load_plans(tmp_path)
    second.unlink()
    with pytest.raises(PlanFileError, match=r"rank_1\.bin is missing"):
        load_plans(tmp_path)


def files_in(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()}


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    used, fresh = tmp_path / "used", tmp_path / "fresh"
    export_plans(plan_ascend_group(replace(SMALL_ASCEND, ep=4), "forward"), used)
    mine = dict.fromkeys(("notes.txt", "my_tiling.bin", "runtime_config_input_rank_3.bin.old"), 0)
    for name in mine:
        (used / name).touch()
    for plans in (plan_ascend_group(SMALL_ASCEND, "backward"), every_kind("forward")["cpu mhc"][0]):
        export_plans(plans, used)
        written = {path.name: path.stat().st_size for path in export_plans(plans, fresh)}
        assert files_in(used) == written | mine


def test_an_export_that_fails_leaves_the_earlier_one(tmp_path, monkeypatch):
    export_plans(plan_ascend_group(SMALL_ASCEND, "forward"), tmp_path)
    before = files_in(tmp_path)

    def fill_the_disk(plan):
        if plan.rank:
            raise OSError("No space left on device")
        return dump_plan(plan)

    monkeypatch.setattr(export, "dump_plan", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        export_plans(plan_ascend_group(SMALL_ASCEND, "backward"), tmp_path)
    assert files_in(tmp_path) == before
    assert load_plans(tmp_path)[0].direction == "forward"


@pytest.mark.parametrize("fault", ["missing", "truncated", "damaged"])
def test_every_file_of_an_export_is_checked(tmp_path, fault):
    plans = plan_ascend_group(SMALL_ASCEND, "backward")
    for path in export_plans(plans, tmp_path):
        if (fault, path.name) == ("damaged", "gmm_workspace.bin"):
            continue
        export_plans(plans, tmp_path)
        with path.open("r+b") as file:
            file.seek(100)
            file.truncate() if fault == "truncated" else file.write(b"\xaa")
        if fault == "missing":
            path.unlink()
        with pytest.raises(PlanFileError, match=path.name):
            load_plans(tmp_path)


@pytest.mark.parametrize("plans", [[], PLAN, [PLAN, PLAN]])
def test_only_a_whole_group_is_exported(tmp_path, plans):
    with pytest.raises(ValueError, match=r"plans (has ranks|is empty)"):
        export_plans(plans, tmp_path)
    assert not files_in(tmp_path)
