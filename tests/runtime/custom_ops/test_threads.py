"""`libraries=` from several threads, beside eager calls of the same operators."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.custom_shapes import PROGRAMS, inputs
from harness.isolation import isolated
from harness.tensors import difference


def differences(functionalize, module, program, make_inputs):
    def call(number):
        function = functionalize(program, libraries=[module]) if number % 3 else program
        tensors = make_inputs()
        return function(*tensors), tensors

    def state():
        return [torch._C._dispatch_dump(name) for name in module.library.kernels]

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(call, range(90)))
    during = []
    functionalize(lambda: during.extend(state()), libraries=[module])()
    assert during == state()
    return {difference(result, results[0]) for result in results}


def test_a_module_of_this_release(aten_module, plain):
    arguments = aten_module.functionalize, plain, PROGRAMS["view_list"], inputs
    assert isolated(lambda: differences(*arguments)) == {None}


def test_the_kernels_are_off_once_the_pass_has_ended(aten_module, plain):
    def failing(x, y):
        PROGRAMS["view"](x, y)
        raise KeyboardInterrupt

    def history():
        with torch._subclasses.FakeTensorMode():
            x = torch.ones(4, 6, requires_grad=True)
            return torch.ops.shapes.heads(x, 2).grad_fn.name()

    wanted = history()
    with pytest.raises(KeyboardInterrupt):
        aten_module.functionalize(failing, libraries=[plain])(*inputs())
    assert history() == wanted == "torch::autograd::WarnNotImplemented"
