"""Everything that one run reads, joined into Inputs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from functools import partial

from ..config import StrPath
from ..diagnostics import Diagnostics, Position, suggest
from ..resources import resource_dir
from ..schema.meaning import same_meaning
from ..schema.model import ATEN, Name
from .aten import InstalledAten
from .declarations import Declaration, Inputs, PlacedRule, Rule
from .duplicates import merge_duplicates
from .entries import Entries, Reference
from .installed import INSTALL_TORCH
from .layouts import read_schema_file
from .rules import Row, RuleBook, qualified, read_rules_file, read_values, words_of
from .source import read_text
from .tree import YamlFile
from .undeclared import report_undeclared


def read_inputs(
    paths: Iterable[StrPath],
    diagnostics: Diagnostics,
    *,
    aten: bool = False,
    namespace: str | None = None,
    rules: Iterable[StrPath] = (),
) -> Inputs:
    """Read schema files and rules files. Faulty entries are reported and left out."""
    reading = _Reading(diagnostics, namespace or ATEN)
    for path in dict.fromkeys(os.fspath(each) for each in paths):
        reading.add_schema_file(path)
    if aten:
        reading.add_installed_aten()
    for path in dict.fromkeys(os.fspath(each) for each in rules):
        reading.add_rules_file(path)
    return reading.finish()


class _Reading:
    def __init__(self, diagnostics: Diagnostics, namespace: str) -> None:
        self._diagnostics = diagnostics
        self._namespace = namespace
        self._installed = InstalledAten(diagnostics)
        self._takes_installed = False
        self._entries = Entries()
        self._rows: list[Row] = []
        self._empty_files: list[str] = []
        self._declared: dict[Name, Declaration] = {}
        self._wanted: set[Name] = set()
        self._autogen: set[Name] = set()
        self._lacks_torch = False
        self._undeclared: list[tuple[str, Name, Position]] = []

    def add_schema_file(self, path: str) -> None:
        file = self._open(path)
        if file is None:
            return
        if self._namespace == ATEN and self._installed.has_text(file.text):
            self._installed.load(shown_as=path)
            self._takes_installed = True
            return
        count, reported = len(self._entries), len(self._diagnostics.items)
        read_schema_file(file, self._namespace, self._entries)
        faults = (
            item.severity == "error" for item in self._diagnostics.items[reported:]
        )
        if count == len(self._entries) and not any(faults):
            self._empty_files.append(path)

    def add_installed_aten(self) -> None:
        self._load_installed(is_needed=True)
        self._takes_installed = True

    def add_rules_file(self, path: str) -> None:
        file = self._open(path)
        if file is None:
            return
        self._rows += read_rules_file(file, self._namespace)
        if not file.text.strip():
            remedy = "write `rules: []` if that is meant"
            message = "the rules file is empty"
            self._diagnostics.warning("empty-file", message, remedy, Position(path))

    def finish(self) -> Inputs:
        entries, installed = self._entries, self._installed
        if any(each.schema.name.namespace == ATEN for each in entries.declarations):
            self._load_installed()
        self._declared, lost = merge_duplicates(
            entries.declarations, installed.declarations, self._diagnostics
        )
        entries.faulty |= lost
        given = list(self._declared.values())
        self._adopt_installed_entries()
        self._autogen = {name for each in entries.declarations for name in each.autogen}
        installed.warn_of_strangers(given, self._follow_references())
        rules = self._merge_rules()
        report_undeclared(
            self._undeclared, self._declared, installed, self._diagnostics
        )
        self._warn_of_hidden_mutations(rules)
        self._report_emptiness()
        context = () if self._takes_installed else installed.declarations.values()
        declarations = tuple(self._declared.values())
        return Inputs(declarations, rules, tuple(context), frozenset(self._wanted))

    def _open(self, path: str) -> YamlFile | None:
        text = read_text(path, self._diagnostics)
        return None if text is None else YamlFile(path, text, self._diagnostics)

    def _load_installed(
        self, *, is_needed: bool = False, position: Position | None = None
    ) -> None:
        self._installed.load()
        if is_needed and self._installed.path is None and not self._lacks_torch:
            self._lacks_torch = True
            message = "found no installed PyTorch with a native_functions.yaml"
            self._diagnostics.error("no-torch", message, INSTALL_TORCH, position)

    def _adopt_installed_entries(self) -> None:
        installed = self._installed
        if self._takes_installed:
            for name in installed.variants.intersection(self._declared):
                del self._declared[name]
            self._declared.update(installed.declarations)
            return
        # A backend's list repeats aten's schemas, but not how aten implements them.
        # Only in a file like aten's own does the lack of `dispatch` say anything.
        stating = {
            each.position.path
            for each in self._declared.values()
            if each.dispatch is not None and each.schema.name in installed
        }
        for name, each in list(self._declared.items()):
            is_silent = each.dispatch is None and not each.has_structured_delegate
            if is_silent and name in installed.variants:
                del self._declared[name]
                self._wanted.add(name)
            elif own := installed.declarations.get(name):
                if not same_meaning(own.schema, each.schema):
                    if each.position.path in stating:
                        continue
                    own = own._replace(schema=each.schema, autogen=())
                known = own._replace(position=each.position) if is_silent else each
                self._declared[name] = known._replace(
                    autogen=tuple(dict.fromkeys(known.autogen + each.autogen)),
                    tags=own.tags | each.tags,
                )

    def _resolve(self, reference: Reference) -> Name:
        """A bare name is aten's, unless the inputs declare it in --namespace."""
        name = reference.name
        if reference.is_bare and not self._is_given(name):
            return name._replace(namespace=ATEN)
        return name

    def _is_given(self, name: Name) -> bool:
        return name in self._declared or name in self._entries.faulty

    def _follow_references(self) -> list[Reference]:
        """Declare what entries name. Returns the names that aten lacks."""
        missed = []
        # Under an unknown heading, a word counts as a name if most of its list do.
        balance: Counter[Position | None] = Counter()
        for reference in self._entries.references:
            is_found = self._follow(reference)
            balance[reference.guessed_in] += 1 if is_found else -1
            if not is_found:
                missed.append(reference)
        unknown = []
        for reference in missed:
            name = self._resolve(reference)
            if name.namespace == ATEN:
                if reference.guessed_in is None or balance[reference.guessed_in] > 0:
                    unknown.append(reference)
            elif reference.guessed_in is None:
                self._undeclared.append(("the entry", name, reference.position))
        return unknown

    def _follow(self, reference: Reference) -> bool:
        name = self._resolve(reference)
        if self._is_given(name):
            return True
        if name.namespace == ATEN:
            is_needed = reference.guessed_in is None
            self._load_installed(is_needed=is_needed, position=reference.position)
            if own := self._installed.declarations.get(name):
                self._declared[name] = own._replace(position=reference.position)
                return True
            if name in self._installed.variants:
                self._wanted.add(name)
                return True
        return name in self._autogen

    def _merge_rules(self) -> dict[Name, PlacedRule]:
        rows = [*self._inline_rows(), *self._rows]
        if any(self._may_name_aten(row) for row in rows):
            self._load_installed()
        book = RuleBook(self._diagnostics)
        if self._installed.is_loaded or any(
            n.namespace == ATEN for n in self._declared
        ):
            self._add_builtin_rules(book)
        if not rows:
            return book.rules()
        known = {*self._declared, *self._installed.declarations}
        known |= self._installed.variants
        known.update(name for each in self._declared.values() for name in each.autogen)
        for row in rows:
            for name, position in row.subjects:
                if name in known:
                    self._add_rule(book, row, name, position, known)
                elif name not in self._entries.faulty:
                    self._undeclared.append(("the rule", name, position))
        return book.rules()

    def _inline_rows(self) -> Iterable[Row]:
        for subject, node, file in self._entries.rules:
            name = self._resolve(subject) if isinstance(subject, Reference) else subject
            yield Row([(name, file.position(node))], read_values(file, node))

    def _may_name_aten(self, row: Row) -> bool:
        spaces = {name.namespace for name, _ in row.subjects}
        for name in row.mentioned():
            is_own = not name.namespace and any(
                name._replace(namespace=space) in self._declared for space in spaces
            )
            spaces.add(name.namespace or ("" if is_own else self._namespace))
        return ATEN in spaces

    def _add_builtin_rules(self, book: RuleBook) -> None:
        for path in sorted(resource_dir("yaml").glob("aten_*.yaml")):
            file = self._open(str(path))
            for row in read_rules_file(file, ATEN) if file else ():
                values = qualified(row.values or {}, partial(_in_namespace, ATEN))
                for name, position in row.subjects:
                    book.add_builtin(name, values, position)

    def _add_rule(
        self, book: RuleBook, row: Row, name: Name, at: Position, known: set[Name]
    ) -> None:
        def place(bare: Name) -> Name:
            default = _in_namespace(self._namespace, bare)
            own = _in_namespace(name.namespace, bare)
            return default if default in known and own not in known else own

        values = None if row.values is None else qualified(row.values, place)
        inverse = (values or {}).get("inverse")
        if isinstance(inverse, Name) and inverse not in known:
            remedy = suggest(inverse.local, words_of("inverse"), "")
            if remedy:
                message = f"`inverse` cannot be `{inverse.local}`"
                self._diagnostics.error("bad-rule", message, remedy, at)
                values = None
        if values is None or not book.add(name, values, at):
            # Without its rule the operator might get a kernel that is wrong.
            self._declared.pop(name, None)
            self._wanted.discard(name)

    def _warn_of_hidden_mutations(self, rules: dict[Name, PlacedRule]) -> None:
        for name, each in self._declared.items():
            schema = each.schema
            if any(result.type.base != "NoneType" for result in schema.returns):
                continue
            rule = rules[name].rule if name in rules else Rule()
            if name in self._installed or rule.mutates is not None or rule.skip:
                continue
            if not any(argument.is_written for argument in schema.arguments):
                self._diagnostics.warning(
                    "returns-nothing",
                    f"{name} returns nothing and declares no mutation",
                    "if it writes to an argument, mark that `Tensor(a!)` or add the "
                    "rule `mutates: [name]`; if it does not, say `mutates: []`",
                    each.position,
                )

    def _report_emptiness(self) -> None:
        diagnostics = self._diagnostics
        is_empty = not self._declared and not self._wanted
        remedy = "list entries such as `- func: mylib::scale_(Tensor(a!) x) -> ()`"
        for path in self._empty_files:
            message = "the file has no operators"
            if is_empty:
                diagnostics.error("no-operators", message, remedy, Position(path))
            else:
                diagnostics.warning("empty-file", message, remedy, Position(path))
        if is_empty and not diagnostics.errors:
            first = next((each.position for each in self._entries.references), None)
            diagnostics.error("no-operators", "no operator is declared", remedy, first)


def _in_namespace(namespace: str, name: Name) -> Name:
    return Name(namespace, name.base, name.overload)
