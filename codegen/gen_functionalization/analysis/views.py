"""Pair a view with its copying form and its inverse, or derive them."""

from __future__ import annotations

from typing import Literal

from ..reader.declarations import InverseMethod, Rule
from ..schema.model import ATEN, TENSOR, Argument, Name, Return, Schema, Type
from .catalog import Catalog, RuleError
from .mutations import Decision, refusal
from .pairing import Pairing, copy_namesake, scatter_namesake, types, view_namesake
from .plan import Inverse, Variant, View, ViewCall
from .signatures import (
    has_aliases,
    plain_arguments,
    plain_returns,
    stem,
    written,
)

Outputs = Literal["one", "list", "tuple"]

_PIECES = ("select_piece", "slice_piece")
_MAY_OVERLAP = ("elements", "storage")


class Unsupported(Exception):
    """The schema describes no view that a base and an inverse can express."""


class Views:
    """The view records of one plan, each made once, with the variants that it needs."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.records: dict[Name, View] = {}
        self.variants: dict[Name, tuple[Variant, ...]] = {}
        self._notes: dict[Name, list[str]] = {}

    def plan_call(self, schema: Schema, rule: Rule, in_place: bool) -> Decision:
        try:
            view = self.record(self._view_behind(schema, rule, in_place))
        except Unsupported as why:
            return refusal(schema, str(why))
        arguments = tuple(a.name for a in view.schema.arguments)
        if set(arguments) != {a.name for a in schema.arguments}:
            raise RuleError(
                f"{schema.name} cannot stand for the view {view.schema.name}",
                f"both must take the same arguments, by name: {', '.join(arguments)}",
            )
        inverse = view.inverse.operator or f"`{view.inverse.method}`"
        reason = f"its copying form is {view.copy.name} and its inverse is {inverse}"
        if view.schema is not schema:
            reason = f"it acts as the view {view.schema.name}: {reason}"
        reason = "; ".join([reason, *self._notes.get(schema.name, ())])
        call = ViewCall(view.schema.name, arguments, in_place)
        return Decision(call, reason, self.variants[view.schema.name])

    def _view_behind(self, schema: Schema, rule: Rule, in_place: bool) -> Schema:
        if rule.view is not None:
            return self._catalog.named_by_rule("view", rule.view)
        if in_place:
            return self._partner(schema, view_namesake(schema, self._catalog)) or schema
        return schema

    def _partner(self, schema: Schema, pairing: Pairing) -> Schema | None:
        note = pairing.doubt
        if pairing.partner is not None and schema.name.namespace != ATEN:
            note = f"{pairing.partner.name} is paired by name, as both follow PyTorch's convention"
        notes = self._notes.setdefault(schema.name, [])
        if note and note not in notes:
            notes.append(note)
        return pairing.partner

    def record(self, schema: Schema) -> View:
        if schema.name not in self.records:
            self._add(schema, self._catalog.rule(schema.name))
        return self.records[schema.name]

    def _add(self, schema: Schema, rule: Rule) -> None:
        base, outputs = _shape(schema)
        is_aten = schema.name.namespace == ATEN
        copy, is_declared = self._copy(schema, rule)
        # A variant calls the operator as it is defined, whatever a rule adds to its schema.
        source = self._catalog.declared.get(schema.name)
        defined = source.schema if source else schema
        variants = []
        # aten's own copying forms are offered as functions, and left alone in the dispatcher.
        if is_aten or not is_declared:
            reshapes = rule.inverse == "reshape" and rule.layout == "contiguous"
            variants.append(Variant("copy", copy, defined, reshapes=reshapes))
        inverse = self._declared_inverse(schema, rule, base, outputs)
        if inverse is None:
            scatter = self._scatter(schema, base, outputs)
            inverse = Inverse("scatter", scatter.name)
            if self._catalog.entry(scatter.name) is None:
                variants.append(Variant("scatter", scatter, defined))
        is_known = is_aten and (rule.inverse or rule.inverse_view) is not None
        self.variants[schema.name] = tuple(variants)
        self.records[schema.name] = View(
            schema,
            base.name,
            outputs,
            copy,
            inverse,
            layout=rule.layout or ("any" if is_known else "strides"),
            may_overlap=inverse.method in _MAY_OVERLAP or not is_known,
            in_place=base.is_written,
            declared=None if is_aten else self._declared(schema, defined, base),
        )

    def _declared(
        self, schema: Schema, defined: Schema, base: Argument
    ) -> Schema | None:
        bases = [defined.aliased_by(result) for result in defined.returns]
        if base.is_written or all(each and each.name == base.name for each in bases):
            return None
        name = f"_generated_{schema.name.base}_view"
        return schema._replace(name=self._catalog.free_name(schema.name, name))

    def _copy(self, schema: Schema, rule: Rule) -> tuple[Schema, bool]:
        base = f"{stem(schema)}_copy"
        returns = plain_returns(schema.returns) or (Return(TENSOR),)
        wanted = Schema(schema.name, plain_arguments(schema.arguments), returns)
        if rule.copy is not None:
            copy = self._catalog.named_by_rule("copy", rule.copy)
            _check_types("copy", copy, wanted)
            return copy, True
        if declared := self._partner(
            schema, copy_namesake(schema, wanted, self._catalog)
        ):
            return declared, True
        return wanted._replace(name=self._catalog.free_name(schema.name, base)), False

    def _declared_inverse(
        self, schema: Schema, rule: Rule, base: Argument, outputs: Outputs
    ) -> Inverse | None:
        if rule.inverse_view is not None:
            other = self._catalog.named_by_rule("inverse_view", rule.inverse_view)
            others = tuple(a for a in schema.arguments if a is not base)
            wanted = Schema(schema.name, (base, *others), (Return(TENSOR),))
            _check_types("inverse_view", other, wanted, is_view=True)
            _check_method(schema, "reshape", outputs)
            copy, is_declared = self._copy(other, self._catalog.rule(other.name))
            if not is_declared and other is not schema:
                raise RuleError(
                    f"`inverse_view` names {other.name}, which has no declared copying form",
                    "leave the rule out to have the inverse derived",
                )
            return Inverse("view", other.name, copy.name)
        if isinstance(rule.inverse, Name):
            scatter = self._catalog.named_by_rule("inverse", rule.inverse)
            _check_types("inverse", scatter, _scatter_schema(schema, base, outputs))
            return Inverse("scatter", scatter.name)
        if rule.inverse is not None:
            _check_method(schema, rule.inverse, outputs)
            return Inverse(rule.inverse)
        return None

    def _scatter(self, schema: Schema, base: Argument, outputs: Outputs) -> Schema:
        wanted = _scatter_schema(schema, base, outputs)
        pairing = scatter_namesake(schema, wanted, self._catalog)
        return self._partner(schema, pairing) or wanted._replace(
            name=self._catalog.free_name(schema.name, f"{stem(schema)}_scatter")
        )


def _shape(schema: Schema) -> tuple[Argument, Outputs]:
    if targets := written(schema):
        returns_others = any(schema.aliased_by(r) != targets[0] for r in schema.returns)
        too_many = len(targets) > 1 or len(schema.returns) > 1
        if too_many or returns_others or targets[0].type != TENSOR:
            raise Unsupported(
                "an in-place view changes one tensor and returns no other"
            )
        return targets[0], "one"
    bases = {schema.aliased_by(result) for result in schema.returns}
    base = next(iter(bases), None)
    if len(bases) != 1 or base is None:
        raise Unsupported("its returns are not all views of one argument")
    if base.type != TENSOR:
        raise Unsupported(f"it is a view of {base.name}, which is a {base.type}")
    marks = [result.alias for result in schema.returns if result.alias]
    if any(mark.is_write for mark in marks):
        raise Unsupported(f"a return is marked as written, and {base.name} is not")
    sets = {name for mark in marks for name in mark.sets}
    for other in schema.arguments:
        is_tensor = other is not base and other.type.holds_tensors
        if is_tensor and other.alias and sets.intersection(other.alias.sets):
            raise Unsupported(f"it may be a view of {base.name} or of {other.name}")
    types = [result.type for result in schema.returns]
    if types == [Type("Tensor", ("[]",))]:
        return base, "list"
    if any(result_type != TENSOR for result_type in types):
        raise Unsupported("a view returns tensors, or one list of tensors")
    return base, "one" if len(types) == 1 else "tuple"


def _scatter_schema(schema: Schema, base: Argument, outputs: Outputs) -> Schema:
    taken = {a.name for a in schema.arguments}

    def unused(name: str) -> str:
        return name if name not in taken else unused(name + "_")

    others = plain_arguments(a for a in schema.arguments if a is not base)
    arguments = [Argument(base.name, TENSOR), Argument(unused("src"), TENSOR), *others]
    if outputs != "one":
        arguments.append(Argument(unused("output"), Type("int"), keyword_only=True))
    return Schema(schema.name, tuple(arguments), (Return(TENSOR),))


def _check_types(
    key: str, given: Schema, wanted: Schema, is_view: bool = False
) -> None:
    if types(given) != types(wanted) or has_aliases(given) != is_view or written(given):
        raise RuleError(
            f"{given.name} cannot be the `{key}` of {wanted.name}",
            f"it needs the types of {wanted.signature}"
            + (", and must be a view" if is_view else ", with no alias annotations"),
        )


def _check_method(schema: Schema, method: InverseMethod, outputs: Outputs) -> None:
    if method in _PIECES:
        fits = outputs != "one" and schema.argument("dim") is not None
        need = "several outputs and an argument `dim`"
    elif method == "unpermute":
        fits = outputs == "one" and len(schema.arguments) == 2
        need = "one output, and one argument besides the base"
    else:
        fits = outputs == "one" or method in (*_MAY_OVERLAP, "none")
        need = "one output"
    if not fits:
        raise RuleError(
            f"that inverse does not fit {schema.name}: it is for a view with {need}",
            "leave the rule out to have the inverse derived",
        )
