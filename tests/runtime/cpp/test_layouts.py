"""The strides that kernels get and that results report, also on other devices."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from harness.tensors import difference

pytestmark = pytest.mark.slow
aten = torch.ops.aten


def result_strides(x):
    turned = x.permute(2, 0, 1)
    results = [
        turned.flip(0),
        turned.roll(1, 0),
        turned.sort(1).values,
        turned.cumsum(0),
        turned.tril(),
        turned.softmax(0),
        turned.sum(0),
        turned @ turned.mT,
        turned[:, torch.tensor([1, 0])],
        turned.masked_fill(turned > 0, 1),
        turned.index_fill(0, torch.tensor([0]), 1),
        torch.cat([turned, turned]),
        torch.complex(turned, turned),
        F.hardswish(turned),
        F.pad(turned, (1, 1)),
        *torch._foreach_neg([turned]),
    ]
    return [result.stride() for result in results]


def test_results_report_eagers_strides(loaded, remove):
    x = torch.ones(2, 3, 4)
    pure = functionalize(result_strides, remove=remove)
    assert loaded(lambda: (pure(x), pure(x))) == (result_strides(x),) * 2


def test_a_symbolic_input_keeps_its_strides_after_a_write(loaded, remove):
    def fn(x):
        return x.add_(1) * x.stride(0), x[0].neg_() * x.stride(0)

    def work():
        x, y, z = (torch.ones(3, 8)[:, :4] for _ in range(3))
        graph = make_fx(functionalize(fn, remove=remove), tracing_mode="symbolic")(x)
        return difference(graph(y), fn(z))

    assert loaded(work) is None


class StridesOf(TorchDispatchMode):
    """Keeps the strides of one argument of `op`, and does not run it."""

    def __init__(self, op, position):
        super().__init__()
        self.op, self.position = op, position

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket is not self.op:
            return op(*args, **(kwargs or {}))
        self.strides = args[self.position].stride()
        results = tuple(torch.ones(1) for _ in op._schema.returns)
        return results if len(results) > 1 else results[0]


def test_a_scaled_product_gets_its_matrix_by_columns(loaded, remove):
    def work():
        a, one = torch.ones(16, 32), torch.ones(())
        with StridesOf(aten._scaled_mm, 1) as seen:
            functionalize(lambda w: aten._scaled_mm(a, w.t(), one, one), remove=remove)(
                a
            )
        return seen.strides

    assert loaded(work) == (1, 32)


@pytest.mark.parametrize("heads", [1, 2])
def test_attention_gets_its_bias_with_aligned_rows(loaded, remove, heads):
    attention = aten._scaled_dot_product_efficient_attention

    def fn(q, mask):
        bias = q.new_zeros(1, 1, 5, 8)[..., :5].add_(mask)
        return attention(q, q, q, bias.expand(1, heads, 5, 5), False)

    def work():
        with StridesOf(attention, 3) as seen:
            functionalize(fn, remove=remove)(
                torch.ones(1, heads, 5, 8), torch.ones(5, 5)
            )
        return seen.strides

    *_, row, element = loaded(work)
    assert (row % 8, element) == (0, 1)


def test_a_number_from_the_cpu_fills_an_expanded_tensor(loaded, remove):
    def fn(x):
        x.expand(2, 3).fill_(torch.tensor(2.0))
        return x

    def work():
        with FakeTensorMode():
            return functionalize(fn, remove=remove)(torch.empty(3, device="meta")).shape

    assert loaded(work) == (3,)
