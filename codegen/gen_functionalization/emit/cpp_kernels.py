"""One operator's kernel, as `cpp/kernel.cpp.jinja` takes it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import jinja2

from ..analysis import plan as plans
from ..analysis.dispatcher import dim_position, position
from .cpp_syntax import argument_names, braces, string
from .environment import BUILT_IN_PREFIX

_BODY = "cpp/body.cpp.jinja"

# The macro that writes each kind of kernel, and whether it names arguments.
_MACROS: dict[type, tuple[str, bool]] = {
    plans.Decompose: ("decompose", False),
    plans.PassThrough: ("pass_through", False),
    plans.BuiltinCall: ("builtin", False),
    plans.Refuse: ("refuse", False),
    plans.Mutation: ("mutation", True),
    plans.ViewCall: ("view", True),
}


class Kernel(NamedTuple):
    """`statements` run where `condition` is empty or holds, and `otherwise` elsewhere."""

    function: str
    schema: str
    arguments: list[str]
    statements: list[str]
    condition: str = ""
    otherwise: list[str] = []  # noqa: RUF012


class KernelBuilder:
    """A user's `body.cpp.jinja` need hold only the macros that it changes."""

    def __init__(self, plan: plans.Plan, environment: jinja2.Environment) -> None:
        variables = {
            "plan": plan,
            "string": string,
            "listed": _listed,
            "sources": _sources,
            "position": position,
            "dim_position": dim_position,
        }
        self._macros: dict[str, Any] = {}
        for name in (f"{BUILT_IN_PREFIX}/{_BODY}", _BODY):
            self._macros |= vars(environment.get_template(name).make_module(variables))

    def build(self, operator: plans.Operator, function: str) -> Kernel:
        kernel, schema = operator.kernel, string(operator.schema)
        if isinstance(kernel, plans.HiddenMutation):
            names = argument_names(operator.schema)
            condition = str(self._macros["condition"](kernel, names)).strip()
            then = self._statements(kernel.then, names)
            otherwise = self._statements(kernel.otherwise, names)
            return Kernel(
                function, schema, [*names.values()], then, condition, otherwise
            )
        if type(kernel) not in _MACROS:
            raise TypeError(
                f"{operator.name}: no C++ for a {type(kernel).__name__} kernel"
            )
        names = argument_names(operator.schema) if _MACROS[type(kernel)][1] else {}
        statements = self._statements(kernel, names)
        if not names:  # such a kernel stands on one line
            statements = ["\n".join(statements)]
        return Kernel(function, schema, [*names.values()], statements)

    def _statements(self, kernel: object, names: dict[str, str]) -> list[str]:
        macro = self._macros[_MACROS[type(kernel)][0]]
        return str(macro(kernel, names)).strip().split("\n")


def _listed(items: Iterable[str | int], names: dict[str, str]) -> str:
    """Arguments by name, and results by number."""
    return braces(names[i] if isinstance(i, str) else f"result({i})" for i in items)


def _sources(sources: Iterable[plans.Source], names: dict[str, str]) -> str:
    def spelled(source: plans.Source) -> str:
        if source.how == "default":
            return "its_default()"
        if source.how != "value":
            given = (names[name] for name in (source.argument, source.target) if name)
            return f"{source.how}({', '.join(given)})"
        text = names[source.argument]
        for taken in source.takes:
            text = f"with_{taken}_of({text}, {names[source.target]})"
        return text

    return ", ".join(map(spelled, sources))
