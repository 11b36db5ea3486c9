"""What the single launch asks of CANN and torch_npu, and what it refuses."""

import shlex
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tileweave.transports import choice, symmetric
from tileweave.transports.buffers import Buffers
from tileweave.transports.session import session_for
from tileweave_kernels.common.compiled import NotBuiltError
from tileweave_kernels.npu.megakernel import build
from tileweave_testing import npu_double
from tileweave_testing.ascend_simulator import SINGLE_LAUNCH, simulated_npu
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import moe_case
from tileweave_testing.ranks import run_ranks

BF16 = torch.bfloat16


@pytest.fixture
def without_cann(monkeypatch):
    for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"):
        monkeypatch.delenv(name, raising=False)
    build.load.cache_clear()
    with npu_double.npu_on_cpu():
        yield
    build.load.cache_clear()


@pytest.mark.usefixtures("without_cann")
@pytest.mark.parametrize(
    ("make", "keywords", "words"),
    [
        (moe_case, {}, "CANN was not found.*install the CANN toolkit"),
        (mhc_case, {}, "CANN was not found.*install the CANN toolkit"),
        (moe_case, {"dtype": torch.float16}, "not built for float16, only for bfloat16"),
        (moe_case, {"activation": "geglu"}, "not built for .*geglu.*only for SwiGLU"),
        (moe_case, {"biases": (False, True)}, "not built for biases"),
        (moe_case, {"ranks": (2, 0)}, "not built for lora"),
        (moe_case, {"hidden": 65536, "width": 1, "experts": 2}, "not built for a hidden size"),
        (mhc_case, {"dtype": torch.float32}, "not built for float32"),
        (mhc_case, {"streams": 9}, "not built for 9 streams, only for up to 8"),
        (mhc_case, {"tokens": 1, "hidden": 16384}, "not built for more than 65535 values"),
    ],
)
def test_what_is_lacking_is_named_and_auto_goes_on_without_it(make, keywords, words):
    case = make(**{"dtype": BF16} | keywords)
    with pytest.raises(ValueError, match=f"launch='megakernel' on backend='npu' .*{words}"):
        case.run(**SINGLE_LAUNCH)
    case.check(case.run(backend="npu"))


@pytest.mark.usefixtures("without_cann")
def test_another_device_or_backend_is_refused(monkeypatch):
    monkeypatch.setattr(npu_double, "DEVICE_NAME", "Ascend310P3")
    with pytest.raises(ValueError, match="not built for Ascend310P3, only for Atlas A2 and A3"):
        moe_case(dtype=BF16).run(**SINGLE_LAUNCH)
    with pytest.raises(ValueError, match="for mHC, only backend='npu' has launch='megakernel'"):
        mhc_case().run(backend="torch", launch="megakernel")
    with pytest.raises(ValueError, match="launch='one' is unknown"):
        mhc_case().run(launch="one")


@pytest.mark.usefixtures("without_cann")
def test_each_missing_part_of_cann_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("PTO_LIB_PATH", raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    with pytest.raises(NotBuiltError, match="headers were not found; set PTO_LIB_PATH"):
        build.device_path()
    (tmp_path / "include/pto").mkdir(parents=True)
    (tmp_path / "include/pto/pto-inst.hpp").touch()
    with pytest.raises(NotBuiltError, match="called 'bisheng'; install the CANN toolkit"):
        build.device_path()


@pytest.mark.ascend
@pytest.mark.usefixtures("without_cann")
def test_canns_compiler_is_called_once_and_its_library_is_launched(tmp_path, monkeypatch):
    """This one notes its arguments, and hands back the simulator's build."""
    simulator, log = shlex.quote(str(build.host_path("simulator"))), tmp_path / "arguments"
    (compiler := tmp_path / "bin/bisheng").parent.mkdir()
    compiler.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exit\necho "$@" >> {shlex.quote(str(log))}\n'
        f'while [ "$1" != -o ]; do shift; done\ncp {simulator} "$2"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setenv("TILEWEAVE_CACHE", str(tmp_path / "cache"))
    for case in (moe_case(dtype=BF16), moe_case(100, 24, 8, dtype=BF16), mhc_case(dtype=BF16)):
        case.check(case.run(**SINGLE_LAUNCH))
    [command] = log.read_text().splitlines()
    for word in ("-xcce", "--cce-aicore-arch=dav-c220", str(build.SOURCES / "device.cpp")):
        assert word in command.split()
    assert not npu_double.calls["npu_grouped_matmul"] + npu_double.calls["npu_rms_norm"]


@pytest.mark.ascend
def test_a_graph_capture_and_a_private_format_are_refused(monkeypatch):
    case = moe_case(dtype=BF16)
    with simulated_npu(), monkeypatch.context() as patch:
        patch.setattr(npu_double.TORCH_NPU, "get_npu_format", lambda t: 29 if t.dim() == 3 else 2)
        with pytest.raises(ValueError, match="w1 has the private NPU format 29"):
            case.run(**SINGLE_LAUNCH)
        patch.setattr(npu_double.TORCH_NPU.npu, "is_current_stream_capturing", lambda: True)
        with pytest.raises(ValueError, match="cannot be captured in a graph"):
            mhc_case(dtype=BF16).run(**SINGLE_LAUNCH)


def allocate_as_torch_npu_does(rank):
    """Its allocator wants torch's record of group "0", and its rendezvous that of the group. Of the
    peers' memory it has only addresses."""
    import torch.distributed._symmetric_memory as symmetric_memory

    real, cpu = torch._C._distributed_c10d._SymmetricMemory, torch.device("cpu")
    group, npu = dist.new_group([0, 1]), SimpleNamespace(type="npu")

    def require_record(name):
        with pytest.raises(RuntimeError, match="group_info_map"):  # A second one is refused.
            real.set_group_info(name, rank, 2, dist.HashStore())

    def allocate(size, stride, dtype, device):
        require_record("0")
        return torch.ones(size, dtype=dtype)

    def rendezvous(own, group):
        require_record(group.group_name)
        return SimpleNamespace(buffer_ptrs=[own.data_ptr() + ((r - rank) << 30) for r in range(2)])

    session = session_for(group, cpu, 60)
    session_for(part := [dist.new_group([r]) for r in range(2)][rank], cpu, 60)
    torch._C._distributed_c10d._SymmetricMemory = SimpleNamespace(empty_strided_p2p=allocate)
    symmetric_memory.rendezvous = rendezvous
    torch.get_device_module = lambda _: SimpleNamespace(synchronize=lambda _: None)
    assert choice.unavailable("push", group, npu) is None
    buffers = Buffers(lambda tokens, rows: {"received": ((rows,), BF16)}, rank, cpu)
    buffers.reserve(1, 8, lambda size: symmetric.allocate_or_raise(session, group, npu, size, 60))
    assert buffers.addresses.tolist() == [(r - rank) << 30 for r in range(2)]
    assert buffers.windows[rank]["received"].tolist() == [0] * 8
    assert "ep_group is a part" in choice.unavailable("push", part, npu)


@pytest.mark.ascend
def test_symmetric_memory_is_asked_for_as_torch_npu_needs():
    run_ranks(2, allocate_as_torch_npu_does)
