"""After an interrupt at any line, the thread is as it was."""

import gc
import sys
import threading

import pytest
import torch
from torch.utils import _python_dispatch

aten = torch.ops.aten


def thread_state():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        repr(torch._C._dispatch_tls_local_include_set()),
        repr(torch._C._dispatch_tls_local_exclude_set()),
        torch.is_grad_enabled(),
        _python_dispatch.is_in_torch_dispatch_mode(),
        repr(vars(torch.autograd.Function.__base__).get("apply")),
    )


def is_interrupted(call, seen):
    """Interrupt `call` at the first line that is not `seen` yet, from that caller."""

    def trace(frame, event, argument):
        name = frame.f_globals.get("__name__", "")
        if "_runtime" not in name and name != "contextlib":
            return None
        place = (frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti)
        if event == "line" and place not in seen:
            seen.add(place)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except BaseException as error:
        return error
    finally:
        sys.settrace(None)
    return None


def interrupt_everywhere(call, functionalize):
    before, seen = thread_state(), set()
    call()
    while error := is_interrupted(call, seen):
        assert thread_state() == before, error.__traceback__
        assert isinstance(error, KeyboardInterrupt)
        del error
        assert thread_state() == before
    gc.collect()
    assert thread_state() == before
    assert len(seen) > 100
    other = threading.Thread(target=functionalize(torch.neg), args=[torch.ones(1)])
    other.daemon = True
    other.start()
    other.join(60)
    assert not other.is_alive(), "an interrupt left a lock held"


@pytest.fixture
def remove():
    return "mutations_and_views"


def test_plain_call(functionalize):
    captured = torch.arange(6.0).view(2, 3)

    def program(x):
        x[0].add_(1)
        return torch.nn.functional.linear(x, captured.t_().t_()).tolist()

    functional = functionalize(program, preserve=[aten.linear])

    def call():
        try:
            functional(torch.zeros(2, 3))
        finally:
            if captured.shape == (3, 2):
                captured.t_()

    interrupt_everywhere(call, functionalize)
    assert captured.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_under_a_transform(functionalize):
    functional = functionalize(lambda x: x[0].add_(1).sum())

    def inside(x):
        interrupt_everywhere(lambda: functional(x * 1), functionalize)
        return functional(x * 2)

    assert torch.func.grad(inside)(torch.zeros(2)).tolist() == [2, 0]


def test_the_frames_of_an_error_keep_their_locals(functionalize):
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(RuntimeError) as caught:
        functionalize(layer)(torch.ones(3))
    assert all(entry.frame.f_locals for entry in caught.traceback)


def test_two_modules_leave_no_patch_in_any_order(functionalize):
    from torch._dynamo.eval_frame import DynamoStance

    from gen_functionalization.aten import functionalize as other

    before = thread_state(), vars(DynamoStance)["stance"]
    entered, left = threading.Event(), threading.Event()
    seen = []

    def stays(x):
        entered.set()
        left.wait(60)
        seen.append((thread_state()[-2:], DynamoStance().stance))
        return x

    thread = threading.Thread(target=torch.vmap(other(stays)), args=[torch.ones(1)])

    def leaves_first(x):
        seen.append((thread_state()[-2:], "force_eager"))
        thread.start()
        entered.wait(60)
        return x

    torch.vmap(functionalize(leaves_first))(torch.ones(1))
    left.set()
    thread.join()
    assert seen[0] == seen[1]
    assert (thread_state(), vars(DynamoStance)["stance"]) == before
