"""The command line. Each command is one module, imported only when it runs.

A command's module has a docstring (its help), `EXAMPLES`, `add_arguments(parser)` and
`run(arguments, diagnostics) -> int`. It prints results with `console.write`, and raises
GenerationError when it cannot run. `main` prints the diagnostics.
"""

from .commands import main

__all__ = ["main"]
