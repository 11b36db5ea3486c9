"""A call's signature, which is checked and bound once, and its two passes over checked tensors."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, lru_cache
from operator import attrgetter, methodcaller, mul
from typing import Any

import torch
from torch import Tensor

from tileweave.backends import select_backend
from tileweave.moe.checks import Call, Options, check_call
from tileweave.tensors import MOST_ROWS, Guard, check_storage, is_plain, make_readable, overlapping
from tileweave.transports.agreement import Terms
from tileweave_kernels.common import observe, status
from tileweave_kernels.common.moe import GRADS, STACKS, UP_OF, Tensors
from tileweave_kernels.common.moe_program import MoeProgram
from tileweave_kernels.common.signatures import remember, signatures_for
from tileweave_plan import Direction
from tileweave_plan.cache import SMALLEST_BUCKET
from tileweave_plan.moe import Addition, MoeSpec

type Run = Callable[..., Tensors]
"""Like `Signature.run`, or a transport's way to do that between ranks."""

_LAYOUTS_KEPT = 512
"""Each layer's `main_grads` count as one."""


def signature_of(call: Call, autocast: torch.dtype | None) -> "Signature":
    """Only a call that differs from all before it, other than in its token count, is checked."""
    x, ids, weights, parameters, main_grads, options = call
    tensors = [x, ids, weights, *parameters]
    known = signatures_for((options, autocast, main_grads is None, *map(type, main_grads or ())))
    grads = [grad for grad in main_grads or () if grad is not None]
    for signature in known:
        if signature.guard.matches(tensors) and (not grads or signature.grads_guard.matches(grads)):
            routes = weights.shape
            if options.rows == "routed":
                fits = routes == ids.shape and routes[:-1] == x.shape[:-1]
            else:
                fits = routes[0] == x.shape[0]
            if fits and weights.numel() <= MOST_ROWS:
                return signature
    check_call(call, autocast is not None)
    return remember(known, Signature(call, autocast or x.dtype))


def spec_of(
    options: Options, weights: Tensor, parameters: Sequence[Tensor], dtype: torch.dtype
) -> MoeSpec:
    """For the smallest token bucket."""
    shapes = {name: [*map(int, t.shape)] for name, t in zip(options.names, parameters, strict=True)}
    num_experts, *matrix = shapes["w2"]
    if packing := options.packings[1]:
        matrix = [*map(mul, matrix, packing.byte_shape)]
    packings = [p and (p if options.layout == "EOI" else p.transposed()) for p in options.packings]
    hidden_size, width = matrix if options.layout == "EOI" else matrix[::-1]
    gate_up, down = (
        Addition(f"bias{n}" in shapes, shapes.get(f"lora_a{n}", [0, 0])[1], scale)
        for n, scale in enumerate(options.scales, 1)
    )
    top_k = int(weights.shape[-1]) if options.rows == "routed" else 1
    sizes = (SMALLEST_BUCKET, hidden_size, width, num_experts, top_k)
    name = str(dtype).removeprefix("torch.")
    return MoeSpec(*sizes, name, options.activation, gate_up, down, options.fp8, (*packings,))


class Signature:
    """It holds a program for each token bucket, and none of a caller's tensors."""

    def __init__(self, call: Call, dtype: torch.dtype) -> None:
        x, ids, weights, parameters, main_grads, options = call
        self.options, self.labels, self.device = options, options.labels(), x.device
        self.spec = spec_of(options, weights, parameters, dtype)
        self.backend = select_backend(options.backend, self.device, self.spec)
        self.backend.moe.check_launch(self.spec, self.device, options.launch)
        axes, is_routed = x.dim() - 1, options.rows == "routed"
        free = [axes, axes * is_routed, axes, *[None] * len(parameters)]
        grads = [grad for grad in main_grads or () if grad is not None]
        self.guard = Guard([x, ids, weights, *parameters], free)
        self.grads_guard = Guard(grads, [None] * len(grads))
        self._inputs = ("x", "ids", "weights", *options.names)
        self._grads = [f"d{name}" for name in options.names]
        # Views that give the tensors the shapes that executables take.
        self._views: dict[str, Callable[[Tensor], Tensor]] = {}
        for name in options.names:
            if name.startswith("bias") or (options.layout == "EIO" and "lora" not in name):
                view = methodcaller("unsqueeze", 2) if "bias" in name else attrgetter("mT")
                self._views |= dict.fromkeys((name, f"d{name}"), view)
        if x.dim() != 2:
            by_token = methodcaller("view", -1, self.spec.hidden_size)
            self._views |= dict.fromkeys(("x", "y", "dy", "dx"), by_token)
        if weights.dim() != 2:
            by_route = ("weights", "dweights", *["ids"] * is_routed)
            self._views |= dict.fromkeys(by_route, methodcaller("view", -1, self.spec.top_k))
        self._program = lru_cache(None)(self._new_program)
        self._backward_guards: dict[Hashable, list[Guard]] = {}
        self._memo = lru_cache(_LAYOUTS_KEPT)(lambda *layout: {})

    @cached_property
    def terms(self) -> Terms:
        """What the ranks of a group must agree on."""
        spec = self.spec
        return Terms.of(
            {
                "hidden_size": spec.hidden_size,
                "intermediate_size": spec.intermediate_size,
                "num_local_experts": spec.num_experts,
                "top_k": spec.top_k,
                "dtype": f"torch.{spec.dtype}",
                "device_type": self.device.type,
                **{f"the activation's {k}": v for k, v in asdict(spec.activation).items()},
                "what is added to gate_up_weight": repr(spec.gate_up),
                "what is added to down_weight": repr(spec.down),
                "fp8": spec.fp8,
                "backend": self.backend.name,
                "launch": self.options.launch,
            }
        )

    def program(self, num_tokens: int, top_k: int | None = None) -> MoeProgram:
        bits = (max(num_tokens, SMALLEST_BUCKET) - 1).bit_length()
        return self._program(bits, top_k or self.spec.top_k)

    def _new_program(self, bits: int, top_k: int) -> MoeProgram:
        spec = replace(self.spec, num_tokens=1 << bits, top_k=top_k)
        program = self.backend.moe.program(spec, self.device, self.options.launch)
        if program.spec != spec:
            raise ValueError(
                f"backend={self.backend.name!r} made a program for {program.spec}, not {spec}"
            )
        return program

    def run(self, direction: Direction, tensors: Tensors, **fields: Any) -> Tensors:
        """On one rank."""
        return self.program(*tensors["weights"].shape).run(direction, tensors, **fields)

    def forward(
        self, given: Sequence[Tensor], keep: bool, run: Run | None
    ) -> tuple[Tensor, Tensors]:
        """`given` are x, the ids, the routing weights and the parameters. Returns y, and what the
        backward needs if `keep`."""
        tensors = dict(zip(self._inputs, given, strict=True))
        memo = self._memo(keep) if self._prepare(tensors, self.guard.is_ready(given)) else {}
        y = tensors["y"] = torch.empty_like(tensors["x"])
        return y, self._start("forward", tensors, run, memo, rows=self.options.rows, keep=keep)

    def backward(
        self,
        tensors: Tensors,
        grads: Sequence[Tensor | None],
        accumulate: bool,
        run: Run | None,
        part: str = "whole",
    ) -> Sequence[Tensor]:
        """Returns the gradients of x and of the routing weights, and writes or adds to `grads`.

        `tensors` are x, "weights", dy, the parameters and what the forward kept. The caller has
        compared their shapes, dtypes and devices with the forward's.
        """
        wanted = {n: grad for n, grad in zip(self._grads, grads, strict=True) if grad is not None}
        given, dtype = [*tensors.values(), *wanted.values()], tensors["weights"].dtype
        guards = self._backward_guards.setdefault((*tensors, *wanted), [])
        for guard in guards:
            if guard.matches(given):
                break
        else:
            free = [None if name in STACKS else t.dim() for name, t in (tensors | wanted).items()]
            guard = remember(guards, Guard(given, free))
        memo = {}
        if self._prepare(tensors, guard.is_ready(given)):
            memo = self._memo(
                guard, accumulate, *map(Tensor.data_ptr, wanted.values() if accumulate else ())
            )
        if "copied" not in memo:
            memo["copied"] = self._copied(wanted, tensors, accumulate)
        results = []
        if part != "wgrad":
            results = [torch.empty_like(tensors["x"]), torch.empty_like(tensors["weights"])]
            tensors["dx"], tensors["dweights"] = results
        copies = {}
        for name, like in memo["copied"].items():
            copies[name] = torch.zeros(
                wanted[like].shape, dtype=wanted[like].dtype, device=self.device
            )
        self._start(
            "backward", tensors | wanted | copies, run, memo, accumulate=accumulate, part=part
        )
        for name in copies:
            if name in wanted:
                (wanted[name].add_ if accumulate else wanted[name].copy_)(copies[name])
        return (
            results if dtype == torch.float32 or not results else [results[0], results[1].to(dtype)]
        )

    def _prepare(self, tensors: Tensors, is_ready: bool) -> bool:
        """Returns whether the stacks lie as their guard says."""
        if status.records:
            status.raise_deferred()
        if not is_ready:
            make_readable(tensors, self.labels, STACKS)
        if tensors["weights"].dtype != torch.float32:
            tensors["weights"] = tensors["weights"].float()
        for gate, up in UP_OF.items() if "up" in tensors else ():
            if up in tensors and _differ_in_strides(tensors[gate], tensors[up]):
                tensors[gate], tensors[up] = tensors[gate].contiguous(), tensors[up].contiguous()
                is_ready = False
        return is_ready

    def _copied(self, grads: Tensors, tensors: Tensors, accumulate: bool) -> dict[str, str]:
        """The gradients that the kernels cannot safely write, and that so go through a copy. For
        each, the gradient that its copy is like."""
        copied: set[str] = set()
        if accumulate:
            for grad in grads.values():
                check_storage(grad, "main_grads")
            plain = {name: grad for name, grad in grads.items() if is_plain(grad)}
            stacks = {n: t for n, t in tensors.items() if n in STACKS and t.itemsize == 4} | plain
            shared = {[*stacks][index] for index in overlapping([*stacks.values()])}
            copied = grads.keys() - plain | grads.keys() & shared
        likes = {name: name for name in grads if name in copied}
        pair = [name for name in ("dw1", "dup") if name in grads and "up" in self.options.names]
        if (
            len(pair) == 1
            or copied.intersection(pair)
            or (pair and _differ_in_strides(*map(grads.__getitem__, pair)))
        ):
            likes |= dict.fromkeys(("dw1", "dup"), pair[0])
        return likes

    def _start(
        self,
        direction: Direction,
        tensors: Tensors,
        run: Run | None,
        memo: dict[Any, Any],
        **fields: Any,
    ) -> Tensors:
        """`memo` holds the executables of passes whose stacks lie as these do. A "wgrad" part
        gets its inputs from an executable, so they have their shapes already."""
        for name, view in self._views.items():
            if name in tensors and (name in GRADS or fields.get("part") != "wgrad"):
                tensors[name] = view(tensors[name])
        if run is not None:
            return run(direction, tensors, **fields)
        program = self.program(*tensors["weights"].shape)
        key = (program, program.state(), observe.wanted() if observe.observers else None)
        if key not in memo:
            memo[key] = program.executable(direction, tensors, None, **fields)
        return memo[key](tensors, None)


def _differ_in_strides(gate: Tensor, up: Tensor) -> bool:
    """A tile reads both with one set of strides."""
    return any(
        n > 1 and a != b for n, a, b in zip(gate.shape, gate.stride(), up.stride(), strict=True)
    )
