"""Plan -> {path: text}. The only place that knows Python or C++ syntax."""

from __future__ import annotations

from ..analysis.plan import Operator, Plan
from ..config import EmitOptions, Language
from .environment import TemplateFailure, make_environment, template_failures

__all__ = ["TemplateFailure", "kernel_text", "render"]


def render(plan: Plan, options: EmitOptions) -> dict[str, str]:
    """Every output file, by its path within the output folder."""
    environment = make_environment(options)
    files: dict[str, str] = {}
    with template_failures(options):
        if "python" in options.languages:
            from .python import render_python

            files |= render_python(plan, options, environment)
        if "cpp" in options.languages:
            from .cpp import render_cpp

            files |= render_cpp(plan, options, environment)
        if options.templates is not None:
            for text in files.values():
                text.encode()  # a template can write half of a surrogate pair
    return dict(sorted(files.items()))


def kernel_text(
    plan: Plan, operator: Operator, language: Language, options: EmitOptions
) -> str:
    """One operator's kernel as `render` writes it; empty if it has none."""
    from .cpp import cpp_kernel_text
    from .python import python_kernel_text

    write = python_kernel_text if language == "python" else cpp_kernel_text
    with template_failures(options):
        return write(plan, operator, make_environment(options))
