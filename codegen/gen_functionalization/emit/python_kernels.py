"""One operator's decisions as Python expressions, for the templates to arrange."""

from __future__ import annotations

from typing import NamedTuple

from ..analysis.plan import (
    BuiltinCall,
    Decompose,
    HiddenMutation,
    Mutation,
    Operator,
    PassThrough,
    Plan,
    Refuse,
    Source,
    ViewCall,
)
from ..schema.model import ATEN, Argument, Schema
from .python_names import Names, overload, parameters
from .python_syntax import Expression, Group, call, listing, named, string


class MutationSteps(NamedTuple):
    """The statements of a mutation, in order. Those that do not apply are None."""

    must_split: Expression | None
    split: Expression | None
    check: Expression
    compute: Expression
    writes: list[Expression]
    returned: Expression | None


class Decomposition(NamedTuple):
    signature: Expression
    expression: str


class PythonKernel(NamedTuple):
    """Where `condition` holds `mutation` runs; then `otherwise`, or `returned`."""

    operator: Operator
    decorator: Expression
    signature: Expression
    condition: Expression | None = None
    mutation: MutationSteps | None = None
    otherwise: MutationSteps | None = None
    returned: Expression | None = None
    decomposition: Decomposition | None = None


class KernelBuilder:
    def __init__(self, plan: Plan, names: Names, operator: Operator) -> None:
        self._plan, self._names, self._operator = plan, names, operator
        self._schema = operator.schema
        self._function = names.kernels[operator.name]
        self._local = names.parameters(operator.schema, self._function)

    def build(self) -> PythonKernel:
        kernel, everything = self._operator.kernel, self._local.values()
        if self._operator.decomposition is not None:
            return self._decomposed(self._operator.decomposition)
        if isinstance(kernel, Mutation):
            return self._kernel("mutation")._replace(mutation=self._steps(kernel))
        if isinstance(kernel, Decompose):
            itself = overload(self._schema.name)
            return self._kernel("composite", call("ctx.decompose", itself, *everything))
        if isinstance(kernel, HiddenMutation):
            return self._hidden(kernel)
        if isinstance(kernel, ViewCall):
            method = "ctx.view_in_place" if kernel.in_place else "ctx.view"
            arguments = [self._local[name] for name in kernel.arguments]
            return self._kernel(
                "view", call(method, self._names.views[kernel.view], *arguments)
            )
        if isinstance(kernel, BuiltinCall):
            chosen = string(kernel.builtin), overload(self._schema.name)
            return self._kernel("storage", call("ctx.builtin", *chosen, *everything))
        if isinstance(kernel, Refuse):
            return self._kernel("refusal", call("ctx.refuse", string(kernel.message)))
        return self._kernel("plain", self._pass_through())

    def _kernel(
        self, kind: str, returned: Expression | None = None, *options: Expression
    ) -> PythonKernel:
        if hidden := self._operator.hidden_writes:
            options += (named("hidden", listing(map(string, hidden))),)
            if flag := self._operator.hidden_flag:
                options += (named("when", string(flag)),)
        if kind != "composite" and self._operator.rule.returns is not None:
            options += ("hides_results=True",)
        if kind != "decomposed" and (partner := self._operator.partner):
            options += (named("partner", string(str(partner))),)
        kernel = self._operator.kernel
        mutation = kernel.then if isinstance(kernel, HiddenMutation) else kernel
        is_custom = self._schema.name.namespace != ATEN
        if is_custom and isinstance(mutation, Mutation):
            policy = mutation.overlap
            options += (named("overlap", string(policy)),) * (policy != "unchecked")
        decorator = call(f"library.{kind}", string(str(self._schema)), *options)
        signature = call(self._function, "ctx", *self._local.values())
        return PythonKernel(self._operator, decorator, signature, returned=returned)

    def _decomposed(self, expression: str) -> PythonKernel:
        function = self._names.decompositions[self._schema.name]
        returned = call("ctx.inline", function, *self._local.values())
        signature = call(function, *parameters(self._schema).values())
        kernel = self._kernel("decomposed", returned, function)
        return kernel._replace(decomposition=Decomposition(signature, expression))

    def _hidden(self, hidden: HiddenMutation) -> PythonKernel:
        flag = self._local[hidden.flag] if hidden.flag else "True"
        tensors = [self._local[name] for name in hidden.tensors]
        kernel = self._kernel("mutation")._replace(
            condition=call("runtime.writes_any", flag, *tensors),
            mutation=self._steps(hidden.then),
        )
        if isinstance(hidden.otherwise, PassThrough):
            return kernel._replace(returned=self._pass_through())
        return kernel._replace(otherwise=self._steps(hidden.otherwise))

    def _pass_through(self) -> Expression:
        arguments = [passed(a, self._local[a.name]) for a in self._schema.arguments]
        return call("ctx.call", overload(self._schema.name), *arguments)

    def _steps(self, mutation: Mutation) -> MutationSteps:
        local = self._local
        written = [write.argument for write in mutation.writes]
        targets = listing([local[name] for name in written])
        inputs = listing(
            [
                local[a.name]
                for a in self._schema.arguments
                if a.type.holds_tensors and a.name not in written
            ]
        )
        must_split = split = None
        if mutation.itemwise:
            order = list(local)
            must_split = call("ctx.items_overlap", targets, inputs)
            split = call(
                "runtime.by_item",
                "ctx",
                self._function,
                listing(local.values()),
                listing(str(order.index(name)) for name in mutation.itemwise),
            )
        # Only a result that the program can come to hold needs eager's strides.
        on_values = self._schema.name.namespace == ATEN and not (
            any(write.resizes or write.stores for write in mutation.writes)
            or any(isinstance(item, int) for item in mutation.returns)
        )
        method = "ctx.write" if on_values else "ctx.assign"
        writes: list[Expression] = []
        for write in mutation.writes:
            options = [
                string(write.dtype),
                *(["resizes=True"] if write.resizes else []),
            ]
            target = local[write.argument]
            result: Expression = _result(mutation.functional, write.result)
            if write.stores:
                how = string(write.stores)
                result = call("runtime.stored", "ctx", how, target, result)
            writes.append(call(method, target, result, *options))
        returns = [
            self._returned(mutation, *pair) for pair in enumerate(mutation.returns)
        ]
        return MutationSteps(
            must_split,
            split,
            call("ctx.check_overlap", string(mutation.overlap), targets, inputs),
            self._compute(mutation, on_values),
            writes,
            Group("(", returns, ")") if len(returns) > 1 else next(iter(returns), None),
        )

    def _returned(
        self, mutation: Mutation, position: int, item: str | int
    ) -> Expression:
        result = _result(mutation.functional, position)
        argument = self._schema.argument(item) if isinstance(item, str) else None
        if argument is None:
            return result
        name = self._local[argument.name]
        # Where the caller gives no tensor to write to, the operator makes its own.
        return (
            call("runtime.given_or", name, result)
            if argument.type.is_optional
            else name
        )

    def _compute(self, mutation: Mutation, on_values: bool) -> Expression:
        functional = mutation.functional
        function = overload(functional.name)
        if functional.name in self._plan.variants:
            function = f"{self._names.variants[functional.name]}.overload"
        arguments: list[Expression] = []
        by_name = False
        for argument, source in zip(
            functional.arguments, mutation.sources, strict=True
        ):
            if source.how == "default":
                by_name = True
                continue
            value = self._source(source)
            by_name = by_name or argument.keyword_only
            arguments.append(named(argument.name, value) if by_name else value)
        if mutation.broadcasts_copy:
            return call("ctx.copy", function, *arguments)
        return call("ctx.compute" if on_values else "ctx.call", function, *arguments)

    def _source(self, source: Source) -> Expression:
        if source.how == "value":
            value: Expression = self._local[source.argument]
            for taken in source.takes:
                helper = f"runtime.with_{taken}_of"
                value = call(helper, "ctx", value, self._local[source.target])
            return value
        target = self._local[source.target]
        if source.how == "dtype_or":
            return call("runtime.dtype_or", self._local[source.argument], target)
        return f"{target}.{source.how.removesuffix('_of')}"


def passed(argument: Argument, value: Expression) -> Expression:
    return named(argument.name, value) if argument.keyword_only else value


def _result(functional: Schema, index: int) -> str:
    return "result" if len(functional.returns) == 1 else f"result[{index}]"
