"""The layers of the C++ runtime."""

import graphlib
import re

from gen_functionalization.resources import resource_dir

ROOT = resource_dir("runtime") / "cpp"
HEADERS = {path.relative_to(ROOT).as_posix(): path for path in ROOT.rglob("*.h")}

# Each may include only itself and those before it.
LAYERS = [
    "compat",
    "kernel.h",
    "core",
    "views",
    "shared_inputs",
    "mutations",
    "custom_ops",
    "backends",
    "install.h",
]

PRIVATE = re.compile(
    r"fields::|\bimpl::|\b(at|c10)::detail::|unsafeGet|\bunsafe_\w+\(|\._unsafe|impl_of\("
    r"|pyobj|_custom\(|TORCH_VERSION_M\w+ *[<>=]|#if"
)


def included_by(name):
    found = re.findall(r'^#include "(.*\.h)"', HEADERS[name].read_text(), re.M)
    folder = HEADERS[name].parent
    return [(folder / each).resolve().relative_to(ROOT).as_posix() for each in found]


def layer_of(name):
    return LAYERS.index(name.partition("/")[0])


def test_no_header_includes_a_later_room():
    upward = [
        (name, other)
        for name in HEADERS
        for other in included_by(name)
        if layer_of(other) > layer_of(name)
    ]
    assert upward == []


def test_there_is_no_include_circle():
    graph = {name: included_by(name) for name in HEADERS}
    assert sorted(graphlib.TopologicalSorter(graph).static_order()) == sorted(HEADERS)


def found_outside_compat(pattern):
    return [
        f"{name}: {line.strip()}"
        for name, path in HEADERS.items()
        for line in path.read_text().splitlines()
        if layer_of(name) > 0 and pattern.search(line)
    ]


def test_only_compat_knows_pytorchs_internals_and_releases():
    assert found_outside_compat(PRIVATE) == []


def test_no_operator_is_tested_for_by_name():
    assert (
        found_outside_compat(re.compile(r'(==|!=|name_in\(|find_operator\() *"\w+::'))
        == []
    )
