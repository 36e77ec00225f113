"""Run default kernels under the pass again, so that their views never reach a backend.

This uses PyTorch's wrapper, as lazy backends do, and so whichever kernels serve the
Functionalize key: PyTorch's, or a loaded C++ library's.
"""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..compat.bindings import Overload, tree_leaves, tree_map
from ..compat.dispatch import DispatchMode, mode_pushed
from ..compat.functorch import is_functional_wrapper
from ..compat.operators import (
    composite_kernel,
    default_kernel,
    destroy,
    find_or_none,
    has_kernel,
    name_of,
    overloads_of,
)
from ..compat.wrapper import (
    BACKEND_KEYS,
    from_functional_wrapper,
    functionalization_on,
    only_mode,
    to_functional_wrapper,
)

# A default kernel may call its own operator with simpler arguments, but not this often.
_DEEPEST = 8

# A library that is collected takes its kernels with it.
_installed: set[torch.library.Library] = set()


class Refunctionalization:
    """The kernels that one call installed, for the operators named in `ops`."""

    def __init__(self, library: torch.library.Library, ops: Sequence[str]) -> None:
        self._library, self.ops = library, tuple(ops)
        _installed.add(library)

    def undo(self) -> None:
        if self._library in _installed:
            _installed.remove(self._library)
            destroy(self._library)

    def __enter__(self) -> Refunctionalization:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def refunctionalize(
    dispatch_key: Any,
    ops: Any = None,
    *,
    leaks: Sequence[str],
    replaced: Mapping[str, Sequence[str]],
) -> Refunctionalization:
    """`ops` are names, overloads or packets. They replace the backend's own kernels."""
    key = _backend_key(dispatch_key)
    if ops is None:
        chosen = _default_choice(key, leaks, replaced.get(key, ()))
    else:
        named = ops if isinstance(ops, Iterable) and not _is_one(ops) else [ops]
        chosen = [op for each in named for op in _resolve(each, leaks)]
    by_name = {name_of(op): op for op in chosen}

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
        for name, op in by_name.items():
            library.impl(name, _kernel(op, key), key, allow_override=True)
    return Refunctionalization(library, sorted(by_name))


def _is_one(ops: Any) -> bool:
    return isinstance(ops, str) or bool(overloads_of(ops))


def _backend_key(dispatch_key: Any) -> str:
    key = str(getattr(dispatch_key, "name", dispatch_key))
    if key not in BACKEND_KEYS:
        raise ValueError(
            f"{key!r} is not the dispatch key of a backend."
            f" Use one of {', '.join(BACKEND_KEYS)}."
        )
    return key


def _default_choice(
    key: str, leaks: Sequence[str], replaced: Sequence[str]
) -> list[Overload]:
    def defined(names: Sequence[str]) -> list[Overload]:
        found = map(find_or_none, names)
        return [op for op in found if op is not None and default_kernel(op)]

    faulty = defined(replaced)
    if faulty and not any(has_kernel(op, key) for op in faulty):
        warnings.warn(
            f"The {key} backend has not registered its kernels yet. When it does, they"
            " will win over these: call refunctionalize after initializing it.",
            stacklevel=4,
        )
    return faulty + [op for op in defined(leaks) if not has_kernel(op, key)]


def _resolve(named: Any, leaks: Sequence[str]) -> Iterator[Overload]:
    """A packet stands for those of its overloads that can be served."""
    if isinstance(named, str):
        name = named if "::" in named else f"aten::{named.removeprefix('aten.')}"
        overloads = overloads_of(find_or_none(name))
    else:
        overloads = overloads_of(named)
    if not overloads:
        raise ValueError(f"{named!r} is no operator. Write 'aten::name.overload'.")
    obstacles = [_obstacle(op, leaks) for op in overloads]
    if all(obstacles):
        raise ValueError(f"{named} cannot be re-functionalized: {obstacles[0]}.")
    return (op for op, why in zip(overloads, obstacles, strict=True) if not why)


def _obstacle(op: Overload, leaks: Sequence[str]) -> str | None:
    schema = op._schema
    if schema.is_mutable or op.is_view:
        return "the pass removes views and mutations before a backend sees them"
    if default_kernel(op) is None:
        return "it has no CompositeExplicitAutograd kernel to run"
    view = find_or_none(schema.name.removesuffix("_scatter"))
    is_scatter = schema.name.endswith("_scatter") and (view is None or view.is_view)
    is_copy = torch.Tag.view_copy in op.tags and name_of(op) not in leaks
    if is_copy or is_scatter:
        return "the pass itself calls it, so the backend must implement it"
    return None


class _Depths(threading.local):
    def __init__(self) -> None:
        self.of: Counter[Overload] = Counter()


_depths = _Depths()


class _Router(DispatchMode):
    """Sends a default kernel's calls through the pass, unless they stay on the host.

    A kernel may compute sizes or permutations in CPU tensors and then read their memory,
    which a wrapper does not have.
    """

    def __init__(self, key: str) -> None:
        super().__init__()
        self._key = key

    def _is_host(self, device: torch.device | None) -> bool:
        return (device is None or device.type == "cpu") and self._key != "CPU"

    def wrap(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or self._is_host(value.device):
            return value
        return value if _is_wrapped(value) else to_functional_wrapper(value)

    def _settle(self, result: Any) -> Any:
        on_host = _is_wrapped(result) and self._is_host(result.device)
        return _unwrap(result) if on_host else self.wrap(result)

    def __torch_dispatch__(
        self, op: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten._unsafe_view.default:
            op = torch.ops.aten.view.default  # PyTorch's pass lets it through
        uses_backend = any(map(_is_wrapped, tree_leaves((args, kwargs))))
        if not uses_backend and self._is_host(kwargs.get("device")):
            return op(*args, **kwargs)
        # PyTorch's pass would hand a composite to the backend whole.
        composite = composite_kernel(op)
        if composite is not None and not has_kernel(op, self._key):
            with mode_pushed(self):
                return composite(*args, **kwargs)
        with functionalization_on():
            return tree_map(self._settle, op(*args, **kwargs))


def _kernel(op: Overload, key: str) -> Callable[..., Any]:
    default, router = default_kernel(op), _Router(key)
    assert default is not None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _depths.of[op] == _DEEPEST:
            raise RuntimeError(
                f"Under the pass, the default kernel of {name_of(op)} leads back"
                f" to that operator. The {key} backend needs a kernel of its own for it."
            )
        args, kwargs = tree_map(router.wrap, (args, kwargs))
        _depths.of[op] += 1
        try:
            with only_mode(router):
                results = default(*args, **kwargs)
        finally:
            _depths.of[op] -= 1
        with functionalization_on():
            results = tree_map(_unwrap, results)
        leaves = tree_leaves((args, kwargs))
        is_factory = not any(isinstance(leaf, torch.Tensor) for leaf in leaves)
        return (
            router.wrap(results) if is_factory and _backend_wraps(results) else results
        )

    return kernel


def _is_wrapped(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_functional_wrapper(value)


def _unwrap(value: Any) -> Any:
    return from_functional_wrapper(value) if _is_wrapped(value) else value


def _backend_wraps(result: Any) -> bool:
    """Outside the pass, a lazy backend's factories return wrappers, to start the pass."""
    if not isinstance(result, torch.Tensor):
        return False
    return _is_wrapped(torch.empty(0, device=result.device))
