"""What a module with aten calls. Its own rooms are imported on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from . import kernel_api
from .custom_ops.module_library import checked_libraries
from .kernel_api import *
from .kernel_api import Library

Function = Callable[..., Any]


def register(library: Library, *, export_variants: bool = False) -> Any:  # type: ignore[no-redef]
    return kernel_api.register(
        library, export_variants=export_variants, hand_over=_hand_over
    )


def _hand_over(*arguments: Any) -> Any:
    from .python_pass.hand_over import hand_over

    return hand_over(*arguments)


def functionalize(
    fn: Function,
    library: Library,
    remove: str,
    modules: Iterable[Any],
    decompositions: Mapping[Any, Function] | None,
    preserve: Iterable[Any] = (),
) -> Function:
    from .python_pass.functionalize import functionalize

    libraries = checked_libraries(library, modules)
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


def lift_state(program: Any, library: Library) -> Any:
    from .graphs.export import lift_state

    return lift_state(program, _graph_options(library, "mutations", (), None, None))


def backend(
    compiler: str | Function, *options: Any, keep_input_mutations: bool = False
) -> Function:
    from .graphs.compile import Backend

    return Backend(compiler, _graph_options(*options), keep_input_mutations)


def find_hazards(
    fn: Function, args: Any, kwargs: Any, library: Library, modules: Iterable[Any]
) -> list[Any]:
    from .graphs.compile.find import find_hazards

    return find_hazards(fn, args, kwargs or {}, checked_libraries(library, modules))


def reinplace(
    graph: Any, library: Library, modules: Iterable[Any], donate: Iterable[int] = ()
) -> Any:
    from .graphs.reinplace import reinplace

    return reinplace(graph, checked_libraries(library, modules), donate)


def _graph_options(
    library: Library,
    remove: str,
    modules: Iterable[Any],
    decompositions: Mapping[Any, Function] | None,
    preserve: Iterable[Any] | None,
) -> Any:
    from .graphs.options import checked_options

    libraries = checked_libraries(library, modules)
    return checked_options(libraries, remove, decompositions, preserve)


def add_back_views(fn: Function, library: Library, modules: Iterable[Any]) -> Function:
    from .backends.add_back_views import add_back_views

    return add_back_views(fn, checked_libraries(library, modules))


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
