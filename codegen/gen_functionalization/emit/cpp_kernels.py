"""One operator's kernel, as `cpp/kernel.cpp.jinja` takes it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ..analysis import plan as plans
from ..analysis.dispatcher import dim_position, position
from ..schema.model import Name
from .cpp_syntax import argument_names, braces, string

_KINDS: dict[type, str] = {
    plans.Decompose: "decompose",
    plans.PassThrough: "pass_through",
    plans.BuiltinCall: "builtin",
    plans.Refuse: "refuse",
    plans.Mutation: "mutation",
    plans.HiddenMutation: "hidden_mutation",
    plans.ViewCall: "view",
}


@dataclass
class Kernel:
    """`plan` is the decision for `operator`, and `function` the kernel's C++ name."""

    function: str
    operator: plans.Operator
    plan: object
    views: Mapping[Name, plans.View]

    string = staticmethod(string)

    def __post_init__(self) -> None:
        if (of := type(self.plan)) not in _KINDS:
            raise TypeError(f"{self.operator.name}: no C++ for a {of.__name__} kernel")
        self.kind = _KINDS[of]
        self.schema = string(self.operator.schema)

    @cached_property
    def names(self) -> dict[str, str]:
        """The C++ name of each argument."""
        return argument_names(self.operator.schema)

    def branch(self, plan: object) -> Kernel:
        return replace(self, plan=plan)

    def listed(self, items: Iterable[str | int]) -> str:
        """Arguments by name, and results by number."""
        names = self.names
        return braces(names[i] if isinstance(i, str) else f"result({i})" for i in items)

    def sources(self, sources: Iterable[plans.Source]) -> str:
        return ", ".join(_spelled(source, self.names) for source in sources)

    def view_fields(self) -> list[tuple[str, object]]:
        """The fields of the runtime's `View` that differ from their defaults."""
        assert isinstance(self.plan, plans.ViewCall)
        view = self.views[self.plan.view]
        inverse = view.inverse
        fields = {
            "view": string(view.schema.name),
            "copy": string(view.copy.name),
            "base": position(view.schema, view.base),
            "inverse": f"Inverse::{inverse.method}",
            "inverse_operator": inverse.operator and string(inverse.operator),
            "inverse_copy": inverse.copy and string(inverse.copy),
            "dim": dim_position(view),
            "needs": view.layout != "any" and f"Needs::{view.layout}",
            "may_overlap": view.may_overlap and "true",
            "copy_only": view.in_place and "true",
            "declared": view.declared and string(view.declared.name),
        }
        return [(field, value) for field, value in fields.items() if value]


def _spelled(source: plans.Source, names: dict[str, str]) -> str:
    if source.how == "default":
        return "its_default()"
    if source.how != "value":
        given = (names[name] for name in (source.argument, source.target) if name)
        return f"{source.how}({', '.join(given)})"
    text = names[source.argument]
    for taken in source.takes:
        text = f"with_{taken}_of({text}, {names[source.target]})"
    return text
