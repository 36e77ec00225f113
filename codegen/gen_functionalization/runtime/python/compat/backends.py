"""Dynamo, AOTAutograd and Inductor, as a backend of torch.compile meets them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from .bindings import _C, tree_leaves
from .dispatch import without_modes
from .fx_graphs import auto_functionalized_version, parts_of_bases, trying_on_fakes

# The calls by which Dynamo's graphs enter and leave a transform, or take a gradient.
TRANSFORM_CALLS = frozenset(
    {
        *("_add_batch_dim", "_remove_batch_dim", "_wrap_for_grad", "_unwrap_for_grad"),
        *("_make_dual", "_unpack_dual", "_autograd_grad", "grad", "backward"),
    }
)

data_address: Callable[[Tensor], int] = _C._data_address
storage_address: Callable[[Tensor], int] = _C._storage_address


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that hold the data of a wrapper subclass. A plain tensor holds its own."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [
        t for part in parts if isinstance(part, Tensor) for t in inner_tensors(part)
    ]


def follows_its_base(tensor: Tensor) -> bool:
    """Whether it is a view whose gradient goes straight to its base."""
    if not tensor._is_view() or tensor._backward_hooks:
        return False
    kinds = _C._autograd.CreationMeta
    kind = _C._autograd._get_creation_meta(tensor)
    return bool(kind in (kinds.DEFAULT, kinds.MULTI_OUTPUT_NODE))


# Dynamo's graphs.


def grad_mode_after(node: fx.Node, before: bool, outer: list[bool]) -> bool:
    """`outer` holds the modes to which the open blocks of inference mode return."""
    name = getattr(node.target, "__name__", "")
    if name in ("_set_grad_enabled", "set_grad_enabled"):
        return bool(node.args[0])
    if name == "_enter_inference_mode":
        outer.append(before)
        return not node.args[0]
    if name == "_exit_inference_mode":
        return outer.pop()
    return before


def operands_written_by(node: fx.Node, args: Any, kwargs: Any) -> list[Any]:
    """For the higher-order operators that write without a body."""
    name = getattr(node.target, "__name__", "")
    if name == "invoke_leaf_function":
        return [args[4 + int(index)] for index in args[3].split(",") if index]
    if name != "triton_kernel_wrapper_mutation":
        return []
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors

    kernel = kwargs["kernel_idx"], kwargs["constant_args_idx"], kwargs["kwargs"]
    names = get_mutated_tensors(*kernel, kwargs["tma_descriptor_metadata"])
    return [kwargs["kwargs"][name] for name in names]


def module_like(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """With all that Dynamo has left on `module` for AOTAutograd."""
    result = fx.GraphModule(module, graph)
    for name, child in module.named_children():
        if not hasattr(result, name):
            result.add_module(name, child)
    own = vars(result)
    own.update({k: v for k, v in vars(module).items() if k not in own})
    result.meta = dict(module.meta)
    return result


def copy_source(node: fx.Node, original: fx.Node | None) -> None:
    """AOTAutograd asks each placeholder where in the frame it came from."""
    node._dynamo_source = getattr(original, "_dynamo_source", None)


def recompile_limit() -> int:
    return int(torch._dynamo.config.recompile_limit)


def count_graph(route: str) -> None:
    torch._dynamo.utils.counters["gen_functionalization"][route] += 1


@contextmanager
def forgetting_compiles() -> Iterator[Callable[[], None]]:
    """A backend calls the result. Its frame then takes no place in Dynamo's cache."""
    codes: list[Any] = []

    def note_frame() -> None:
        codes.append(torch._guards.TracingContext.get().traced_code[0])

    try:
        with torch._dynamo.config.patch(recompile_limit=1 << 10):
            yield note_frame
    finally:
        for code in codes:
            _C._dynamo.eval_frame.reset_code(code)


# Fake tensors.


@contextmanager
def blank_fakes(mode: Any) -> Iterator[None]:
    """For trying calls in `mode`, whatever surrounds the compile. Some are meant to fail."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with without_modes(), torch.inference_mode(False), torch.no_grad(), mode:
            yield
    finally:
        log.disabled = was_disabled


def fake_on(device: torch.device, meta: Tensor, mode: Any) -> Tensor:
    """Ten times as fast as a factory call in `mode`."""
    return torch._subclasses.FakeTensor(mode, meta, device)


def trying_on(fake: Any) -> Any:
    return trying_on_fakes(fake.fake_mode)


def new_fake_mode() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(shape_env=ShapeEnv())


def fake_mode_of(values: Any) -> Any:
    """That of the running compile, or else of `values`, or else a new one."""
    return torch._guards.detect_fake_mode(values) or new_fake_mode()


def as_traced(value: Any, fake_mode: Any) -> Any:
    """The fake that AOTAutograd makes of an input, with the sizes that Dynamo left open."""
    from torch._library.fake_class_registry import maybe_to_fake_obj

    if isinstance(value, list):
        return [as_traced(item, fake_mode) for item in value]
    if isinstance(value, torch.ScriptObject):
        return maybe_to_fake_obj(fake_mode, value)
    if not isinstance(value, Tensor) or fake_mode.is_our_fake(value):
        return value
    context = torch._guards.TracingContext.try_get()
    if context is None or value not in context.tensor_to_context:
        fake = fake_mode.from_tensor(value, static_shapes=True)
    else:
        sizes = context.tensor_to_context[value]
        fake = fake_mode.from_tensor(
            value, symbolic_context=sizes, source=sizes.tensor_source
        )
    # The mode remembers it weakly, and PyTorch 2.9 frees it under whoever gets it from there.
    vars(fake_mode).setdefault("kept_inputs", []).append(fake)
    return fake


def is_symbolic(fake: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_symbols

    if holds_float(fake):
        return True
    kinds = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return isinstance(fake, kinds) and has_free_symbols(fake)


def holds_float(fake: Any) -> bool:
    """Dynamo passes a Python float that varies as a tensor."""
    return isinstance(getattr(fake, "item_memo", None), torch.SymFloat)


@contextmanager
def compiling_with(fake_mode: Any) -> Iterator[None]:
    """For a compile that Dynamo is not waiting for."""
    with torch._guards.tracing(torch._guards.TracingContext(fake_mode)):
        yield


@contextmanager
def symbolic_tracing(fake_mode: Any) -> Iterator[None]:
    """As AOTAutograd runs a graph: composites in Python, where sizes stay symbolic."""
    from torch._dispatch.python import enable_python_dispatcher

    with ExitStack() as stack:
        stack.enter_context(fake_mode)
        if fake_mode.shape_env is not None:
            stack.enter_context(enable_python_dispatcher())
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(fx.traceback.preserve_node_meta())
        fake_mode.epoch += 1
        yield
        fake_mode.epoch += 1


def interpret(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """New nodes take the metadata, and new sizes the bounds, of those in `module`."""
    from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

    interpreter = PropagateUnbackedSymInts(module)
    interpreter.extra_traceback = False
    return interpreter.run(*inputs)


# AOTAutograd.


def run_untraced(module: fx.GraphModule, fakes: Sequence[Any], fake_mode: Any) -> None:
    """Run it as AOTAutograd first does: functionalized, and with nothing recorded."""
    from torch._functorch._aot_autograd.functional_utils import to_fun
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.nn.utils.stateless import _reparametrize_module
    from torch.utils._pytree import tree_map_only

    above = _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.Functionalize))
    attributes = [*module.named_parameters(), *module.named_buffers()]
    state = {name: as_traced(tensor, fake_mode) for name, tensor in attributes}
    has_cache = torch.is_autocast_cache_enabled()
    with (
        symbolic_tracing(fake_mode),
        above,
        FunctionalTensorMode(_allow_token_discovery=True),
    ):
        torch.set_autocast_cache_enabled(False)
        was_lenient, fake_mode.allow_non_fake_inputs = (
            fake_mode.allow_non_fake_inputs,
            True,
        )
        try:
            fakes, state = tree_map_only(Tensor, to_fun, (list(fakes), state))
            with _reparametrize_module(module, state):
                interpret(module, fakes)
        finally:
            fake_mode.allow_non_fake_inputs = was_lenient
            torch.set_autocast_cache_enabled(has_cache)


def was_written(tensor: Tensor) -> bool | None:
    """None where PyTorch traces a body before it functionalizes it, and so cannot tell."""
    from torch._functorch._aot_autograd.functional_utils import (
        has_data_mutation,
        is_fun,
    )

    return bool(has_data_mutation(tensor)) if is_fun(tensor) else None


def recompute_positions() -> None:
    """In the graph being traced. The partitioner would save them, at 8 bytes an element."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    mode: Any = get_proxy_mode()
    positions: set[fx.Node] = set()
    for node in mode.tracer.graph.nodes if mode else ():
        operands = [
            n for n in node.all_input_nodes if isinstance(n.meta.get("val"), Tensor)
        ]
        is_start = getattr(node.target, "overloadpacket", None) is torch.ops.aten.arange
        is_start = is_start or node.target is torch.ops.prims.iota.default
        is_index = getattr(node.meta.get("val"), "dtype", None) is torch.int64
        is_drawn = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if (
            is_index
            and not is_drawn
            and (is_start or (operands and positions.issuperset(operands)))
        ):
            positions.add(node)
            node.meta.update(
                recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=1 << 30
            )


def call_whole(op: Any, args: Any, kwargs: Any) -> Any:
    """Call a functional composite past PyTorch's functionalization, which takes it apart."""
    from torch._subclasses import functional_tensor

    mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL)
    if mode is None:
        return op(*args, **kwargs)
    api: Any = functional_tensor.PythonFunctionalizeAPI(mode)
    args, kwargs = api.unwrap_tensors((tuple(args), kwargs))
    with functional_tensor.disable_functional_mode():
        result = op(*args, **kwargs)
    return api.wrap_tensors(result)


@contextmanager
def cached_as(key: str | None, functions: Sequence[Any]) -> Iterator[None]:
    """Let AOTAutograd cache a graph that calls `functions`. None leaves it uncached."""
    from torch._inductor import config

    names = [f"{function.__module__}.{function.__name__}" for function in functions]
    marked = dict.fromkeys(names, key) if key else {}
    known = config.unsafe_marked_cacheable_functions
    with config.patch(unsafe_marked_cacheable_functions={**known, **marked}):
        yield


def over_aot_autograd(compiler: Any, keep_input_mutations: bool) -> Any:
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return aot_autograd(
        fw_compiler=compiler,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=keep_input_mutations,
    )


def boxed(function: Any) -> Callable[[list[Any]], Any]:
    """In AOTAutograd's calling convention: one list, which the callee may empty."""
    from torch._functorch._aot_autograd.utils import make_boxed_func

    # The result of AOTAutograd itself has copied that mark from a function inside it.
    is_wrapped = not isinstance(function, torch.nn.Module) and hasattr(
        function, "zero_grad"
    )
    is_boxed = getattr(function, "_boxed_call", False) and not is_wrapped
    return function if is_boxed else make_boxed_func(function)


def written_parts(node: fx.Node) -> list[tuple[Any, Any, Any]]:
    """For the functional form of a custom write: each base, and the view that is written."""
    kwargs: Any = node.kwargs
    op: Any = node.args[0] if node.args else None
    version = auto_functionalized_version(node.target)
    if "tensors_to_clone" in kwargs:
        bases = [kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]]
    elif version == 2 and isinstance(op, torch._ops.OpOverload):
        parts: list[tuple[Any, Any, Any]] = []
        bases = kwargs["_all_bases"]
        parts_of_bases(op, kwargs, lambda i, *view: parts.append((bases[i], *view)))
        return parts
    elif version == 1:
        written = [kwargs.get(a.name) for a in op._schema.arguments if a.is_write]
        bases = [base for base in tree_leaves(written) if base is not None]
    else:
        bases = kwargs.get("_all_bases", [])
    return [(base, None, ()) for base in bases]


def computed_from_sizes(node: fx.Node) -> Any:
    """The symbolic number of `node`, by arithmetic on earlier nodes that hold its symbols."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    graph, last = node.graph, node.prev
    tracer = fx.proxy.GraphAppendingTracer(graph)
    symbols = {
        value.node.expr: fx.Proxy(each, tracer)
        for each in reversed(graph.nodes)
        if each < node and isinstance(value := each.meta.get("val"), torch.SymInt)
    }
    with graph.inserting_before(node):
        result = sympy_interp(
            PythonReferenceAnalysis, symbols, node.meta["val"].node.expr
        )
    while (last := last.next) is not node:
        last.meta["val"] = last.target(*fx.map_arg(last.args, lambda n: n.meta["val"]))  # type: ignore[operator]
    return result.node if isinstance(result, fx.Proxy) else result


# Backends by name.


def named_backend(name: str, mode: Any = None, options: Any = None) -> Any:
    if name == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, None)
    return torch._TorchCompileWrapper(name, mode, options, None)


def add_inductor_pass(
    inductor: Any, hook: str, function: Callable[[fx.Graph], None], key: str | None
) -> None:
    """After the user's own passes at `hook`. Without a key, nothing is cached."""
    from torch._inductor import config, custom_graph_pass

    given = inductor.config.get(hook, getattr(config, hook))
    earlier = [*given] if isinstance(given, list | tuple) else [given][: bool(given)]
    # Where a hook takes only one pass, ours calls the user's.
    inner = [] if hasattr(custom_graph_pass, "get_custom_graph_passes") else earlier

    class Added(custom_graph_pass.CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            for each in (*inner, function):
                each(graph)

        def uuid(self) -> Any:
            keys = [key, *(getattr(each, "uuid", lambda: None)() for each in inner)]
            return repr(keys) if all(keys) else None

    inductor.config[hook] = [*earlier, Added()] if earlier and not inner else Added()
