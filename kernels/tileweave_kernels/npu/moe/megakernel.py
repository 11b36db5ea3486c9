"""The expert FFN with `launch="megakernel"`: one launch for all of a plan's tasks."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tileweave_kernels.common.link import Link
from tileweave_kernels.common.moe import GRADS, UP_OF, Executable, PassSignature, Tensors
from tileweave_kernels.common.moe_program import MoeProgram
from tileweave_kernels.common.workspace import Shapes
from tileweave_kernels.npu.megakernel import device as npu
from tileweave_kernels.npu.megakernel.launches import Peers
from tileweave_kernels.npu.moe import kernel_pass
from tileweave_kernels.npu.moe.plans import AscendExecutable, ascend_spec
from tileweave_plan import Direction, Plan
from tileweave_plan.ascend import AscendMoe
from tileweave_plan.moe import Activation, MoeSpec

_turns = WeakTensorKeyDictionary()
"""For a window's arrivals, what numbers its launches."""


def lacks(spec: MoeSpec) -> str | None:
    if spec.activation != Activation(limit=spec.activation.limit):
        return f"{spec.activation}, only for SwiGLU with or without a limit"
    if spec.gate_up.bias or spec.down.bias:
        return "biases"
    if not spec.is_plain:
        return "lora"
    return kernel_pass.lacks(spec.dtype, spec.hidden_size, spec.intermediate_size)


class MegakernelProgram(MoeProgram):
    def bind(self, signature: PassSignature) -> Executable:
        spec = ascend_spec(self.spec, signature)
        spec = replace(spec, num_cube_cores=npu.num_blocks(signature.device))
        return _Executable(spec, self.spec, signature)

    def transports(self, device: torch.device) -> tuple[str, ...]:
        return ("push",)

    def window_fields(self, num_ranks: int, pulls: bool, num_tokens: int, num_rows: int) -> Shapes:
        spec = self.spec
        sizes = (spec.hidden_size, spec.num_experts, num_ranks, num_tokens * spec.top_k, num_rows)
        return kernel_pass.window_fields(*sizes)


class _Executable(AscendExecutable[kernel_pass.MoePass]):
    keeps_rows = True

    def bind_pass(self, plan: Plan[AscendMoe]) -> kernel_pass.MoePass:
        return kernel_pass.MoePass(plan, self.signature.device, self.shape.activation.limit)

    def run_pass(
        self, direction: Direction, buffers: Tensors, skipped: tuple[str, ...], link: Link | None
    ) -> None:
        kernel, accumulate = self.bound(direction), self.signature.accumulate
        npu.check_tensors(buffers, self.signature.device)
        copies = {name: buffers[name].contiguous() for name in _unreadable(buffers)}
        window = peers = None
        if link:
            window = link.windows[link.place.rank]
            turn = next(_turns.setdefault(window["arrivals"], count(1)))
            parts = (window["counters"], window["arrivals"], window["addresses"])
            peers = Peers(*parts, turn, link.timeout)
        counts, failure = buffers["all_counts"].numpy(), npu.failure_record(self.signature.device)
        tensors = buffers | copies
        npu.start(kernel.launch(tensors, counts, failure, window, peers, accumulate, skipped))
        for name in GRADS.intersection(copies):
            buffers[name].copy_(copies[name])
        if window:  # The next pass, of any layer, writes to the window again.
            _copy_out(window["returned"], buffers[kernel.roles["returned"]][:-1])
            if direction == "forward":
                _copy_out(window["received"], buffers["x_rows"])


def _unreadable(tensors: Tensors) -> Iterator[str]:
    """The stacks that the kernel cannot step through, with both halves of a pair."""
    for name in kernel_pass.STACK_FIELDS:
        if name in tensors and kernel_pass.stack_of(tensors, name) is None:
            yield from tensors.keys() & {name, UP_OF.get(name)}


def _copy_out(rows: Tensor, to: Tensor) -> None:
    to.copy_(rows[: len(to)])
