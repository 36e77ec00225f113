"""What a module with aten calls. Its own rooms are imported on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .kernel_api import *
from .kernel_api import Library

Function = Callable[..., Any]


def functionalize(
    fn: Function,
    library: Library,
    remove: str,
    modules: Iterable[Any],
    decompositions: Mapping[Any, Function] | None,
    preserve: Iterable[Any] = (),
) -> Function:
    from .python_pass.functionalize import functionalize

    libraries = [library, *_libraries(modules)]
    return functionalize(fn, libraries, remove, decompositions, preserve)


def export(
    program: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    *options: Any,
    **more: Any,
) -> Any:
    from .graphs.export import export

    checked = _graph_options(*options)
    return export(program, args, kwargs, dynamic_shapes, checked, **more)


def lift_state(program: Any) -> Any:
    from .graphs.export import lift_state

    return lift_state(program)


def backend(
    compiler: str | Function, *options: Any, keep_input_mutations: bool = False
) -> Function:
    from .graphs.backend import backend

    return backend(compiler, _graph_options(*options))


def find_hazards(
    fn: Function, args: Any, kwargs: Any, library: Library, modules: Iterable[Any]
) -> list[Any]:
    from .graphs.hazards import find_hazards

    return find_hazards(fn, args, kwargs or {}, [library, *_libraries(modules)])


def reinplace(
    graph: Any, library: Library, modules: Iterable[Any], donate: Iterable[int] = ()
) -> Any:
    from .graphs.reinplace import reinplace

    return reinplace(graph, [library, *_libraries(modules)], donate)


def _graph_options(
    library: Library,
    remove: str,
    modules: Iterable[Any],
    decompositions: Mapping[Any, Function] | None,
    preserve: Iterable[Any] | None,
) -> Any:
    from .graphs.options import checked_options

    libraries = [library, *_libraries(modules)]
    return checked_options(libraries, remove, decompositions, preserve)


def add_back_views(fn: Function, library: Library, modules: Iterable[Any]) -> Function:
    from .backends.add_back_views import add_back_views

    return add_back_views(fn, [library, *_libraries(modules)])


def refunctionalize(
    dispatch_key: Any,
    ops: Iterable[Any] | None,
    leaks: Sequence[str],
    replaced: Mapping[str, Sequence[str]],
) -> Any:
    from .backends.refunctionalize import refunctionalize

    return refunctionalize(
        dispatch_key,
        ops,
        leaks=tuple(leaks),
        replaced={key: tuple(names) for key, names in replaced.items()},
    )


def _libraries(modules: Iterable[Any]) -> list[Library]:
    listed = [modules] if hasattr(modules, "library") else list(modules)
    for module in listed:
        # Each output has its own copy of the Library class.
        if not hasattr(getattr(module, "library", None), "kernels"):
            raise TypeError(
                f"libraries= takes imported modules that gen-functionalization wrote,"
                f" not {module!r}"
            )
    return [module.library for module in listed]
