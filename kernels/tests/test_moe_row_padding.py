"""16-bit matmuls on the CPU see few row counts, and give the unpadded results."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tileweave_kernels.torch.moe_math import product, project, weight_grad
from tileweave_testing.accuracy import assert_matches


class MatmulShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.out:
            self.seen.add(args[0].shape)
        return function(*args, **kwargs or {})


def test_many_row_counts_make_few_shapes():
    rows, weight = torch.ones(2048, 4, dtype=torch.bfloat16), torch.ones(4, 4, dtype=torch.bfloat16)
    with MatmulShapes() as shapes:
        for count in range(1, 2048, 7):
            assert product(rows[:count], weight).shape == (count, 4)
    assert 0 < len(shapes.seen) <= 64


def test_padding_and_autocast_change_no_result():
    torch.manual_seed(0)
    for dtype, count in ((torch.bfloat16, 17), (torch.float16, 32), (torch.float32, 5)):
        rows, weight = torch.randn(count, 24).to(dtype), torch.randn(24, 8).to(dtype)
        out, grad = torch.full((count + 1, 8), torch.nan, dtype=dtype), torch.zeros(8, 24)
        expected = rows.double() @ weight.double()
        with torch.autocast("cpu"):
            assert_matches(product(rows, weight), expected, dtype)
            project(rows, weight, out[:count])
            project(rows, weight, out[:count], accumulate=True)
            weight_grad(out[:count], rows, grad, accumulate=True)
        assert out[count].isnan().all()
        assert_matches(out[:count], 2 * expected, dtype)
        assert_matches(grad, 2 * expected.T @ rows.double(), dtype)
