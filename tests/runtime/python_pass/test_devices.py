"""What accelerators need, shown with fake CUDA tensors, CPU streams and late transfers."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from harness.purity import QuietMode

aten = torch.ops.aten


class Log(QuietMode):
    """Each call below the pass, with its arguments and its stream."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs, torch.cpu.current_stream()))
        return op(*args, **(kwargs or {}))

    def of(self, op):
        return next(call[1:] for call in self.calls if call[0] is op)


def test_indices_that_arrive_after_the_call_that_fetches_them(functionalize):
    pending = []

    class LateTransfer(QuietMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op is aten._to_copy.default and kwargs.get("non_blocking"):
                pending.append((result.numpy(), result.tolist()))
                result.zero_()
            return result

    def program(x):
        ids = x.to(torch.int64, non_blocking=True)
        memory, numbers = pending.pop()
        memory[:] = numbers
        packed = torch.nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2), ids)
        return ids.tolist(), (ids + 1).tolist(), packed.batch_sizes.tolist()

    with LateTransfer():
        got = functionalize(program)(torch.tensor([3.0, 1]))
    assert got == ([3, 1], [4, 2], [2, 1, 1])


def test_written_indices_never_show_their_old_memory(functionalize):
    def program(lengths, part):
        view = (own := lengths + 0)[:]
        own[part].sub_(1) if part else own.sub_(1)
        return torch.from_dlpack(torch.to_dlpack(view)).tolist()

    assert functionalize(program)(torch.tensor([3, 2]), None) == [2, 1]
    with pytest.raises(RuntimeError, match="data pointer"):
        functionalize(program)(torch.tensor([3, 2]), 1)


def test_a_view_is_not_copied_before_its_transfer_ends(aten_module):
    pure = aten_module.functionalize(
        lambda x: x.to("cpu", non_blocking=True), remove="mutations_and_views"
    )
    with FakeTensorMode(), Log() as log:
        pure(torch.empty(3, device="cuda"))
    assert not log.of(aten._to_copy.default)[1].get("non_blocking")


def test_streams_wait_for_the_work_that_the_pass_adds(functionalize, monkeypatch):
    side, default, log = torch.cpu.Stream(), torch.cpu.current_stream(), Log()
    monkeypatch.setattr(
        torch.cpu.Stream, "wait_stream", lambda *pair: log.calls.append((pair,))
    )

    def program(x):
        with torch.cpu.stream(side):
            x[0].add_(1)

    x = torch.zeros(2, 2)
    with log:
        functionalize(program)(x)
    assert [call[0] for call in log.calls[-4:]] == [
        (default, side),
        aten.select_scatter.default,
        aten.copy_.default,
        (side, default),
    ]


def test_scaled_mm_gets_a_column_major_operand(functionalize):
    def program(a, w, scale):
        return torch._scaled_mm(a, w.t(), scale, scale, out_dtype=torch.bfloat16)

    with FakeTensorMode(), Log() as log:
        a = torch.empty(16, 32, dtype=torch.float8_e4m3fn, device="cuda")
        w = torch.empty(48, 32, dtype=torch.float8_e4m3fn, device="cuda")
        functionalize(program)(a, w, torch.empty((), device="cuda"))
    assert log.of(aten._scaled_mm.default)[0][1].stride() == (1, 32)


@pytest.mark.parametrize("heads", [1, 3])
def test_attention_gets_a_bias_with_padded_rows(functionalize, heads):
    attention = aten._scaled_dot_product_efficient_attention.default

    def program(q, padded, mask):
        bias = aten.slice(padded, -1, 0, 5).add_(mask).expand(2, heads, 5, 5)
        return attention(q, q, q, bias, False)[0]

    with FakeTensorMode(), Log() as log:
        shapes = (2, heads, 5, 8), (2, 1, 5, 8), (5, 5)
        functionalize(program)(*[torch.empty(s, device="cuda") for s in shapes])
    *outer, last = log.of(attention)[0][3].stride()
    assert last == 1 and all(stride % 8 == 0 for stride in outer)


def test_a_cpu_scalar_fills_an_expanded_tensor_elsewhere(functionalize):
    scalar = torch.tensor(3.0)
    fill = functionalize(lambda x: x.expand(2, 3).fill_(scalar).shape)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fill(torch.empty(3, device="cuda")) == (2, 3)
    with pytest.raises(RuntimeError, match="more than one element"):
        fill(torch.empty(3))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.t().normal_(),
        lambda x: x.t().mul_(1).uniform_(),
        lambda x: x[:, ::2].t().uniform_(),
        lambda x: torch.rand_like(x.t()),
        lambda x: torch.bernoulli(x.t()),
    ],
)
def test_random_numbers_are_drawn_in_eagers_order(traces, draw):
    traces(lambda x: draw(x) + 0, lambda: (torch.full((6, 8), 0.5),))
