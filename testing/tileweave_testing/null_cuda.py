"""Runs Triton's real launch path on CPU tensors, down to a CUDA driver that runs nothing.

It needs a process with no GPU, in which Triton's interpreter was never on.
"""

import ctypes
import json
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from triton import knobs
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver

from tileweave_kernels.triton import TritonBackend

STREAM = 7
_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^\[,\n]*(?:\[(\d+)\])?")


class Launch(NamedTuple):
    function: int
    metadata: dict
    """What Triton stores beside the compiled kernel."""
    shape: tuple
    """The grid, the block and the bytes of shared memory."""
    stream: int
    parameters: list


class _Config(ctypes.Structure):
    _fields_ = (("shape", ctypes.c_uint * 7), ("stream", ctypes.c_void_p))


_Listener = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(_Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


class NullCuda:
    def __init__(self, library):
        self._listener = ctypes.c_void_p.in_dll(library, "on_launch")
        self._kernels = {}

    def note_kernel(self, module, function, name, files, _):
        ptx = Path(files[f"{name}.ptx"]).read_text()
        entry = ptx.partition(f".entry {name}(")[2].partition(")")[0]
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(entry)]
        self._kernels[function] = json.loads(Path(files[f"{name}.json"]).read_text()), sizes

    @contextmanager
    def recording(self):
        """Yields the list of the launches made inside, with the bytes of their parameters."""
        launches = []

        @_Listener
        def note(config, function, parameters):
            metadata, sizes = self._kernels[function]
            values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes)]
            shape, stream = tuple(config[0].shape), config[0].stream
            launches.append(Launch(function, metadata, shape, stream, values))

        self._listener.value = ctypes.cast(note, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            self._listener.value = None


@contextmanager
def null_cuda():
    if torch.cuda.is_available():
        raise RuntimeError("this process has a real CUDA driver, which cannot be replaced")
    with (
        tempfile.TemporaryDirectory() as folder,
        knobs.nvidia.scope(),
        patch.object(TritonBackend, "unavailable", return_value=None),
    ):
        source, path = Path(__file__).with_suffix(".c"), f"{folder}/libcuda.so.1"
        options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["gcc", *options, "-o", path, source], check=True)
        cuda = NullCuda(ctypes.CDLL(path, ctypes.RTLD_GLOBAL))
        knobs.nvidia.libcuda_path = folder
        knobs.runtime.kernel_load_end_hook.add(cuda.note_kernel)
        hopper = CudaDriver()
        hopper.get_current_device = lambda: 0
        hopper.get_current_stream = lambda device: STREAM
        hopper.get_device_capability = lambda device: (9, 0)
        with patch.object(driver, "_active", hopper):
            yield cuda
