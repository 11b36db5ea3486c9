"""Random mHC problems, and their results and gradients as named tensors."""

from dataclasses import dataclass, replace

import torch

from tileweave import mega_mhc
from tileweave_kernels.common.mhc import MhcInputs, MhcOutputs
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_testing.accuracy import assert_matches


@dataclass(frozen=True)
class MhcCase:
    inputs: MhcInputs
    grads: MhcOutputs
    maths: dict

    def with_inputs(self, **inputs):
        return replace(self, inputs=self.inputs._replace(**inputs))

    def with_grads(self, *names):
        """Only the named results get an upstream gradient."""
        dropped = dict.fromkeys(set(MhcOutputs._fields) - set(names))
        return replace(self, grads=self.grads._replace(**dropped))

    def start(self, function=mega_mhc, dtype=None, **keywords):
        """Runs the forward on fresh leaves. Returns the results and the leaves."""
        leaves = MhcInputs._make(
            None if x is None else x.detach().to(dtype or x.dtype).requires_grad_()
            for x in self.inputs
        )
        return function(*leaves, **self.maths, **keywords), leaves

    def finish(self, outputs, leaves):
        pairs = [
            (y, g.to(y.dtype)) for y, g in zip(outputs, self.grads, strict=True) if g is not None
        ]
        named = {f"grad_{name}": x for name, x in leaves._asdict().items() if x is not None}
        ys, gs = zip(*pairs, strict=True)
        grads = torch.autograd.grad(ys, list(named.values()), gs, materialize_grads=True)
        results = dict(zip(MhcOutputs._fields, (y.detach() for y in outputs), strict=True))
        return results | dict(zip(named, grads, strict=True))

    def run(self, function=mega_mhc, dtype=None, **keywords):
        return self.finish(*self.start(function, dtype, **keywords))

    def reference(self):
        return self.run(mhc_reference, torch.float64)

    def check(self, results):
        actual, expected = dict(results), self.reference()
        # Alpha's gradient is three sums of random signs, which can cancel to almost nothing. Bias's
        # is made of the same terms, so the two together give the error a scale.
        for named in (actual, expected):
            named["grad_alpha"] = torch.cat([named["grad_alpha"], named["grad_bias"]])
        for name in expected:
            assert_matches(actual[name], expected[name], self.inputs.residual.dtype, name)

    def check_beside_plain_pytorch(self, results):
        """For 16-bit activations."""
        self.check(results)
        plain = self.run(mhc_reference)
        for name, expected in self.reference().items():
            assert results[name].dtype == plain[name].dtype, name
            # The error of three numbers is too noisy for a ratio.
            if name != "grad_alpha":
                bound = 1.5 * relative_error(plain[name], expected)
                assert relative_error(results[name], expected) <= bound, name


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert torch.equal(actual[name], expected[name]), name


def mhc_case(
    tokens=8,
    hidden=64,
    streams=4,
    *,
    shifted=False,
    opens=False,
    norm=True,
    dtype=torch.float32,
    device="cpu",
    seed=0,
    **maths,
):
    """`tokens` is a count or a leading shape. The logits spread over a few units."""
    generator = torch.Generator(device).manual_seed(seed)
    leading, n = (tokens,) if isinstance(tokens, int) else tokens, streams
    mix_dtype = dtype if maths.get("round_mixes") else torch.float32

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    inputs = MhcInputs(
        None if opens else normal(*leading, hidden, dtype=dtype),
        normal(*leading, n, hidden, dtype=dtype),
        normal(*leading, n, dtype=mix_dtype).sigmoid() if shifted else None,
        None if opens else 2 * normal(*leading, n, dtype=mix_dtype).sigmoid(),
        None if opens else normal(*leading, n, n, dtype=mix_dtype).softmax(-1),
        normal(n * (n + 2), n * hidden) / (n * hidden) ** 0.5,
        torch.tensor([0.7, -0.9, 1.1], device=device),
        normal(n * (n + 2)) / 2,
        1 + normal(hidden, dtype=dtype) / 4 if norm else None,
    )
    # Scaled so that no path into the streams' gradient hides behind a larger one.
    mixes = [normal(*leading, *shape, dtype=mix_dtype) for shape in ((n,), (n,), (n, n))]
    grads = MhcOutputs(
        normal(*leading, n, hidden, dtype=dtype),
        *(grad * (n * hidden) ** 0.5 for grad in mixes),
        normal(*leading, hidden, dtype=dtype),
    )
    return MhcCase(inputs, grads, maths)
