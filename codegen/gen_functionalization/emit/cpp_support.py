"""The C++ runtime as it is copied: only the headers that a plan needs, one file a room."""

from __future__ import annotations

import posixpath
import re

from ..analysis.dispatcher import declared_partners, mutations_of, tracking_of
from ..analysis.plan import BuiltinCall, Plan, ViewCall
from ..resources import resource_dir

# Users' own C++ includes these, so they cannot bring the rest of their rooms along.
_KEPT_APART = frozenset(
    {
        "backends/refunctionalize.h",
        "compat/dispatch.h",
        "compat/release.h",
        "core/boxed.h",
        "core/copies.h",
    }
)
_OWN_INCLUDE = re.compile(r'^#include "([\w./]+\.h)"\n', re.MULTILINE)


def support_files(plan: Plan) -> dict[str, str]:
    """The text of each file of the support folder, by its name."""
    needed = needed_headers(plan)
    headers: dict[str, str] = {}  # each after those that it includes

    def read(path: str) -> None:
        def include(line: re.Match[str]) -> str:
            other = posixpath.normpath(f"./{posixpath.dirname(path)}/{line[1]}")
            if path == "install.h" and other not in needed:
                return ""
            read(other)
            return f'#include "{_file_of(other)}"\n'

        if path not in headers:
            headers[path] = _OWN_INCLUDE.sub(include, _text_of(path))

    for path in ("install.h", "core/copies.h"):
        read(path)
    if plan.holds_aten:
        read("backends/refunctionalize.h")

    rooms: dict[str, dict[str, str]] = {}
    for path, text in headers.items():
        rooms.setdefault(_file_of(path), {})[path] = text
    return {name: _joined(name, parts) for name, parts in rooms.items()}


def runtime_version() -> str:
    """Kernels compile only against a runtime that has the same."""
    return str(re.findall(r"kRuntimeVersion = (\d+);", _text_of("kernel.h"))[0])


def _text_of(path: str) -> str:
    return (resource_dir("runtime") / "cpp" / path).read_text("utf-8")


def needed_headers(plan: Plan) -> list[str]:
    """The lines of install.h that the plan's kernels need."""
    kinds = {type(operator.kernel) for operator in plan.operators}
    mutations = [each for op in plan.operators for each in mutations_of(op)]
    roles = {t.role for op in plan.operators if (t := tracking_of(plan, op))}
    is_needed = {
        "core/composites.h": True,
        "core/registry.h": True,
        "custom_ops/declared_views.h": any(v.declared for v in plan.views.values()),
        "custom_ops/definitions.h": bool(plan.variants),
        "custom_ops/tracking.h": bool(roles or declared_partners(plan)),
        "custom_ops/view_tracking.h": bool(roles - {"mutation"}),
        "mutations/calls.h": bool(mutations),
        "mutations/lists.h": any(mutation.itemwise for mutation in mutations),
        "shared_inputs/calls.h": BuiltinCall in kinds and plan.holds_aten,
        "views/calls.h": ViewCall in kinds,
        "views/storage.h": BuiltinCall in kinds,
    }
    return [path for path in is_needed if is_needed[path]]


def _file_of(path: str) -> str:
    room, _, name = path.rpartition("/")
    return name if not room or path in _KEPT_APART else f"{room}.h"


def _joined(name: str, parts: dict[str, str]) -> str:
    """A file includes each other file once, and never itself."""
    seen = {name}

    def once(line: re.Match[str]) -> str:
        is_new = line[1] not in seen
        seen.add(line[1])
        return line[0] if is_new else ""

    texts = list(parts.values())
    if not next(iter(parts)).endswith(name) or len(parts) > 1:
        bare = (text.replace("#pragma once\n", "") for text in texts)
        titled = (
            f"// ---- {path} ----\n{text}"
            for path, text in zip(parts, bare, strict=True)
        )
        texts = ["#pragma once\n", *titled]
    return re.sub(r"\n{3,}", "\n\n", _OWN_INCLUDE.sub(once, "\n".join(texts)))
