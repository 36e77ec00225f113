"""Config -> Plan -> {path: text}, in memory. Every command and hook goes through here.

The stages are imported where they are used, so `--help` loads neither YAML nor Jinja.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from .codes import stops_the_run
from .config import Config
from .diagnostics import Diagnostics, GenerationError, Position, suggest
from .output.manifest import Manifest, manifest_name, marked
from .resources import resource_dir

if TYPE_CHECKING:
    from .analysis.plan import Plan

_FOLDED_IN_REVIEWS = "* linguist-generated gitlab-generated\n"


def make_plan(config: Config, diagnostics: Diagnostics) -> Plan:
    """Raises GenerationError, unless `keep_going` can do without the faulty entries."""
    from .analysis import analyze
    from .reader import read_inputs

    with _collector_paused():
        inputs = read_inputs(
            config.yaml,
            diagnostics,
            aten=config.aten,
            namespace=config.namespace,
            rules=config.rules,
        )
        plan = analyze(inputs, diagnostics, config.ops)
    errors = diagnostics.errors
    if not errors and not plan.operators:
        message = f"no operator matches --ops {' '.join(config.ops)}"
        diagnostics.error("no-operators", message, "`list` shows the operators' names")
    if not plan.operators or (errors and not config.keep_going):
        raise GenerationError(diagnostics)
    if any(stops_the_run(error.code) for error in errors):
        raise GenerationError(diagnostics)
    return plan


def render_files(
    config: Config, plan: Plan, diagnostics: Diagnostics
) -> dict[str, str]:
    """The whole output by relative path: the main files first, the manifest last."""
    from .emit import render

    if config.templates is not None:
        _warn_of_unused_templates(Path(config.templates), diagnostics)
    with _collector_paused(), template_faults_reported(diagnostics):
        files = render(plan, config.emit_options())
    # In the runtime's own folders, where it meets no file of the user's.
    for folder in (f"{config.name}_runtime/", f"{config.name}_cpp/"):
        if any(path.startswith(folder) for path in files):
            files[f"{folder}.gitattributes"] = _FOLDED_IN_REVIEWS
    mains = [f"{config.name}.py", f"{config.name}.cpp"]
    order = [path for path in mains if path in files] + sorted(files.keys() - {*mains})
    manifest = Manifest.of(files, _torch_release_read(diagnostics))
    return {
        **{path: marked(path, files[path]) for path in order},
        manifest_name(config.name): manifest.text(),
    }


@contextmanager
def template_faults_reported(diagnostics: Diagnostics) -> Iterator[None]:
    from .emit import TemplateFailure

    try:
        yield
    except TemplateFailure as failure:
        remedy = "mend the template; `gen-functionalization path templates` has ours"
        diagnostics.error("bad-template", failure.message, remedy, failure.position)
        raise GenerationError(diagnostics) from None


def dependencies(config: Config, diagnostics: Diagnostics) -> list[Path]:
    """Every file whose change can change the output, the generator's own included."""
    paths = [Path(path) for path in diagnostics.sources if os.path.isfile(path)]
    if config.templates is not None:
        # With its folders, which change when an override is added or removed.
        paths += [Path(config.templates), *sorted(Path(config.templates).rglob("*"))]
    for root in (resource_dir("templates"), Path(__file__).resolve().parent):
        paths += sorted(
            path
            for path in root.rglob("*")
            if "__pycache__" not in path.parts and path.is_file()
        )
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))


def _warn_of_unused_templates(folder: Path, diagnostics: Diagnostics) -> None:
    """A misplaced override would otherwise be passed over in silence."""
    from .reader.source import read_text

    def files_in(root: Path) -> dict[str, Path]:
        paths = (path for path in sorted(root.rglob("*")) if path.is_file())
        return {path.relative_to(root).as_posix(): path for path in paths}

    built_in, given = files_in(resource_dir("templates")), files_in(folder)
    texts = [read_text(str(path), Diagnostics()) or "" for path in given.values()]
    for name, path in given.items():
        is_used = name in built_in or any(name in text for text in texts)
        if not is_used and not path.name.startswith((".", "README")):
            remedy = suggest(name, built_in, f"ours are {', '.join(built_in)}")
            message = f"{name} replaces no built-in template, and none includes it"
            diagnostics.warning("unused-template", message, remedy, Position(str(path)))


def _torch_release_read(diagnostics: Diagnostics) -> str | None:
    from .reader.installed import aten_yaml_path, torch_release

    return torch_release() if str(aten_yaml_path()) in diagnostics.sources else None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A run makes many objects and few cycles, so collecting would only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
