"""The PyTorch stacks that functionalize, each as `run(program, inputs) -> outputs`.

A stack leaves the inputs as the program would, and fails if its graph is not pure.
"""

from __future__ import annotations

import functools

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from .tensors import describe, difference

MODES = ("mutations", "mutations_and_views")


def targets_in(graph):
    nodes = graph.graph.nodes
    return [n.target for n in nodes if isinstance(n.target, torch._ops.OpOverload)]


def assert_pure(graph, remove="mutations"):
    """Only the write-back of inputs may be left."""
    for op in targets_in(graph):
        assert op is torch.ops.aten.copy_.default or not op._schema.is_mutable, op
        assert remove == "mutations" or not op.is_view, op


def called(functionalize, remove, program, inputs):
    return functionalize(program, remove=remove)(*inputs)


def traced(functionalize, remove, tracing_mode, program, inputs):
    function = functionalize(lambda x, y: program(x, y), remove=remove)
    examples = [tensor.clone() for tensor in inputs]
    graph = make_fx(function, tracing_mode=tracing_mode)(*examples)
    assert_pure(graph, remove)
    return graph(*inputs)


def compiled(backend, dynamic, program, inputs):
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        function = torch.compile(
            program, backend=backend, dynamic=dynamic, fullgraph=True
        )
        return function(*inputs)


class Module(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, *inputs):
        return self.program(*inputs)


def exported(program, inputs, variants=True):
    examples = tuple(tensor.clone() for tensor in inputs)
    result = torch.export.export(Module(program), examples).run_decompositions()
    assert_pure(result.graph_module)
    assert not (variants and "auto_functionalized" in result.graph_module.code)
    return result.module()(*inputs)


@functools.cache
def start_lazy():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


def lazy(program, inputs):
    start_lazy()
    moved = [tensor.to("lazy") for tensor in inputs]
    outputs = program(*moved)

    def fetched(tensor):
        assert tensor.device.type == "lazy"
        return tensor.cpu()

    outputs = tree_map_only(torch.Tensor, fetched, outputs)
    with torch.no_grad():
        for tensor, after in zip(inputs, moved, strict=True):
            tensor.copy_(after.cpu())
    return outputs


def function_stacks(functionalize, name):
    """The two modes of one `functionalize`, called and traced."""
    stacks = {}
    for remove, tracing in zip(MODES, ("symbolic", "real"), strict=True):
        stacks[f"{name}-{remove}"] = functools.partial(called, functionalize, remove)
        stacks[f"{name}-{remove}-make_fx"] = functools.partial(
            traced, functionalize, remove, tracing
        )
    return stacks


STACKS = {
    **function_stacks(torch.func.functionalize, "func"),
    "aot_eager": functools.partial(compiled, "aot_eager", False),
    "aot_eager-dynamic": functools.partial(compiled, "aot_eager", True),
    "inductor": functools.partial(compiled, "inductor", False),
    "inductor-dynamic": functools.partial(compiled, "inductor", True),
    "export": exported,
    "lazy": lazy,
}


def fault(stack, program, make_inputs):
    """How the stack differs from eager, in outputs or in inputs afterwards."""
    wanted_inputs, inputs = make_inputs(), make_inputs()
    wanted = program(*wanted_inputs)
    try:
        outputs = stack(program, inputs)
    except Exception as error:
        return describe(error)
    return difference((outputs, inputs), (wanted, wanted_inputs))


def faults(stack, programs, make_inputs):
    found = {name: fault(stack, each, make_inputs) for name, each in programs.items()}
    return {name: why for name, why in found.items() if why}


def faults_in_one_graph(stack, programs, make_inputs):
    """`faults` for a stack that is slow to start. Each program has its own two inputs."""
    functions = list(programs.values())

    def together(*inputs):
        return [f(inputs[2 * i], inputs[2 * i + 1]) for i, f in enumerate(functions)]

    def all_inputs():
        return [tensor for _ in functions for tensor in make_inputs()]

    if fault(stack, together, all_inputs) is None:
        return {}
    return faults(stack, programs, make_inputs) or {"all": "they fail only together"}
