"""That the simulator's checks notice each thing that a device would not forgive."""

import ctypes
import re
import struct
import subprocess
from dataclasses import replace
from functools import cache

import pytest

from tileweave_kernels.npu.megakernel import arguments, build
from tileweave_kernels.npu.run_export import trial_of
from tileweave_kernels.reference.accuracy import TOLERANCE
from tileweave_plan.ascend import AscendMoe, plan_ascend_group, plan_ascend_mhc
from tileweave_plan.ascend.device_table import KINDS, TASK
from tileweave_plan.ascend.tiling import tiling_files
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.verify import UnsafePlanError, verify
from tileweave_testing.ascend_simulator import delayed, without_line
from tileweave_testing.plan_cases import DIRECTIONS

pytestmark = pytest.mark.ascend

LIMIT = max(TOLERANCE.values())
MOE = AscendMoe(12, 48, 32, num_experts=4, top_k=2, ep=2, num_cube_cores=2, split=4)
UNINTERLEAVED = replace(MOE, backward_interleave=False)
MHC = MhcSpec(40, 24, 2, token_tile=16)
SYNC_LINES = [
    (str(path.relative_to(build.SOURCES)), number)
    for path in sorted(build.SOURCES.rglob("*.h"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if path.parent.name != "simulator" and re.search(r"\b(set_flag|wait_flag|pipe_barrier)\(", line)
]


def plans_of(spec, direction):
    if isinstance(spec, MhcSpec):
        return [plan_ascend_mhc(spec, direction, 2)]
    return plan_ascend_group(spec, direction)


def worst(plans, tilings=None):
    return max(trial_of(plans, tilings).errors().values())


def changed(plan, change):
    return replace(
        plan, queues=tuple(replace(q, tasks=tuple(map(change, q.tasks))) for q in plan.queues)
    )


@cache
def sound_plans():
    """Between them they use every slot of every buffer twice."""
    deep = AscendMoe(20, 1700, 16, num_experts=1, top_k=1, ep=1, num_cube_cores=1)
    specs = [(MOE, "backward"), (MHC, "forward"), (MHC, "backward"), (deep, "forward")]
    groups = [plans_of(*each) for each in specs]
    assert max(map(worst, groups)) < LIMIT
    return groups


@pytest.mark.parametrize(("file", "number"), SYNC_LINES)
def test_every_flag_and_barrier_is_missed(file, number):
    groups = sound_plans()
    with without_line(file, number), pytest.raises(RuntimeError, match=r"failed: (flag|hazard): "):
        list(map(worst, groups))


def is_safe(plans):
    try:
        verify(plans)
    except UnsafePlanError:
        return False
    return True


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "spec",
    [MOE, UNINTERLEAVED, MHC, replace(MHC, shifted=True)],
    ids=["moe", "uninterleaved", "classic", "shifted"],
)
def test_every_ops_wait_for_another_is_missed_unless_other_waits_imply_it(spec, direction):
    """The awaited op is held back. That does no harm until the wait is taken out."""
    plans = plans_of(spec, direction)
    signalling = {(e, t.op) for t in plans[0].tasks for e in (*t.signals, *t.peer_signals)}
    edges = {(t.op, op) for t in plans[0].tasks for event, op in signalling if event in t.waits}
    # A launch outlasts its own tasks anyway, but not those of its peers.
    edges = {(waiter, op) for waiter, op in edges if waiter != "terminate" or op == "combine"}
    missed, needed = set(), set()
    for waiter, awaited in edges:

        def hasty(task, waiter=waiter, awaited=awaited):
            kept = [e for e in task.waits if task.op != waiter or (e, awaited) not in signalling]
            return task._replace(waits=tuple(kept))

        damaged = [changed(plan, hasty) for plan in plans]
        with delayed(held=awaited):
            assert worst(plans) < LIMIT
            missed |= {(waiter, awaited)} if worst(damaged) > LIMIT else set()
        needed |= set() if is_safe(damaged) else {(waiter, awaited)}
    assert missed == needed
    assert len(edges - missed) <= 2 < len(missed)


def test_dx_lies_over_dy_only_where_the_planner_has_proved_it_safe():
    def shares(plans):
        launch = trial_of(plans).launches[0]
        address = arguments.LaunchArguments.from_address(launch.address).block
        block = arguments.MoeArguments.from_address(address)
        return block.received == block.results

    safe, unsafe = (plans_of(spec, "backward") for spec in (MOE, UNINTERLEAVED))
    assert (shares(safe), shares(unsafe)) == (True, False)
    with delayed(held="w2_grad"):
        assert max(worst(safe), worst(unsafe)) < LIMIT


@pytest.mark.parametrize(
    ("spec", "op", "words"),
    [
        (MOE, "swiglu", r"op 'down_proj', expert \d: event 'swiglu\[\d\]' has count 0 of 6"),
        (MHC, "projection", r"is mapping\(row=\d.*'projection.*' has count 0 of 1"),
    ],
)
def test_a_wait_that_nothing_ends_is_bounded_and_names_its_task(spec, op, words):
    def silent(task):
        return task._replace(signals=()) if task.op == op else task

    with pytest.raises(RuntimeError, match=words):
        worst([changed(plan, silent) for plan in plans_of(spec, "forward")])


@pytest.mark.parametrize(
    ("name", "offset", "small", "large"),
    [
        ("up_proj", 4 * 426, 16, 256),
        ("up_proj", 4 * 427, 16, 512),
        ("up_proj", 4 * 428, 16, 72),
        ("down_proj", 4 * 444, 1, 8),
        ("swiglu", 24, 3, 20),
        ("swiglu", 28, 16, 1024),
    ],
)
def test_tile_sizes_come_from_the_tiling_records(name, offset, small, large):
    sizes = (140, 16, 16) if offset == 4 * 426 else (20, 80, 520)
    spec, file = AscendMoe(*sizes, 1, 1, 1, num_cube_cores=1), f"{name}_tiling.bin"

    def error(size):
        files = tiling_files(spec, "forward")
        files[file] = bytearray(files[file])
        for record in range(0, len(files[file]), 80 if name == "swiglu" else 4 * 504):
            struct.pack_into("<I", files[file], record + offset, size)
        return worst(plans_of(spec, "forward"), tilings=files)

    assert error(small) < LIMIT
    with pytest.raises(RuntimeError, match="tile: a tile of"):
        error(large)


def test_the_host_mirrors_the_kernels_structs():
    build.load("simulator").tileweave_sizes(sizes := (ctypes.c_int64 * 4)())
    mirrors = (arguments.LaunchArguments, arguments.MoeArguments, arguments.MhcArguments)
    assert list(sizes) == [TASK.itemsize, *map(ctypes.sizeof, mirrors)]
    kinds = re.search(r"enum Kind[^{]*{([^}]*)", (build.SOURCES / "arguments.h").read_text())[1]
    assert re.findall(r"k(\w+)", kinds) == [op.title().replace("_", "") for op in KINDS]


def compiler_errors(name, source, *flags):
    library = build.host_library(name)
    command = [*library.compiler, *library.flags, *flags, "-fsyntax-only", "-xc++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


@pytest.mark.parametrize("core", ["CUBE", "VEC"])
def test_the_devices_entry_point_compiles_against_ptos_a2_and_a3_code(core):
    """Less its launch syntax, and with declarations of what only CANN's compiler has."""
    source = (build.SOURCES / "device.cpp").read_text()
    model = (build.SOURCES / "simulator/cost_model.cpp").read_text()
    builtins = """
        int64_t get_sys_cnt(), get_block_idx();
        enum { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
        void dcci(void*, int);
    """
    prelude = model[: model.index("namespace tileweave")] + builtins
    flags = (f"-D__DAV_{core}__", f"-I{build.SOURCES}")
    assert "error" not in compiler_errors(
        "cost_model", prelude + re.sub("<<<.*>>>", "", source), *flags
    )


def test_a_tile_past_the_end_of_a_memory_does_not_compile():
    room = {"Vec": 184 * 1024 - 64, "Mat": 512 * 1024 - 64, "Left": 2**16, "Right": 2**16}
    lines = [
        "#include <cstdint>",
        "#include <pto/pto-inst.hpp>",
        "namespace tileweave { namespace isa = pto; }",
    ]
    lines += [f'#include "{build.SOURCES}/tiles.h"', "using namespace tileweave;"]
    tiles = {
        "Vec": "pto::Tile<TileType::Vec, float, 16, 16, pto::BLayout::RowMajor, -1, -1>",
        "Mat": "pto::Tile<TileType::Mat, float, 16, 16, pto::BLayout::RowMajor, -1, -1>",
        **{name: f"pto::Tile{name}<float, 16, 16, -1, -1>" for name in ("Left", "Right", "Acc")},
    }
    for name, end in (room | {"Acc": 2**17}).items():
        for over in (0, 32):
            place = f"place<{tiles[name]}, {end - 1024 + over}>(0, 16, 16)"
            lines.append(f"void {name}{over}() {{ {place}; }}")
    errors = compiler_errors("simulator", "\n".join(lines))
    refused = {int(line) for line in re.findall(r"<stdin>:(\d+):\d+: +required from here", errors)}
    assert refused == {n for n, line in enumerate(lines, 1) if "32()" in line}, errors[:2000]
    assert errors.count("error") == errors.count("failed: the tiles do not fit") == 5
