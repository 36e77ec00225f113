"""Define the variants that a process lacks."""

from __future__ import annotations

from typing import Any

import torch

from . import torch_private as private
from .library import Signature, Variant, name_in

_libraries: list[Any] = []


def ensure_defined(variant: Variant) -> private.Overload:
    op = private.find_or_none(variant.name)
    if op is not None:
        return op
    source = private.find(name_in(variant.source))
    signature = Signature(source)
    names = [a.name for a in source._schema.arguments]

    def functional(*args: Any, **kwargs: Any) -> Any:
        values = list(signature.flatten(args, kwargs))
        for name in variant.mutated:
            i = names.index(name)
            values[i] = None if values[i] is None else values[i].clone()
        positional, keywords = signature.split(values)
        result = source(*positional, **keywords)
        results = list(result) if isinstance(result, tuple) else [result]
        results = results[: len(source._schema.returns)]
        clones = [values[names.index(name)] for name in variant.mutated]
        results += [c for c in clones if c is None or not any(c is r for r in results)]
        return results[0] if len(results) == 1 else tuple(results)

    library = torch.library.Library(variant.name.partition("::")[0], "FRAGMENT")
    library.define(variant.schema)
    library.impl(variant.name, functional, "CompositeExplicitAutograd")
    _libraries.append(library)
    return private.find(variant.name)
