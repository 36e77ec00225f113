"""Picks the command, runs it, and turns its outcome into an exit status."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from ..codes import WARNINGS
from ..diagnostics import Diagnostics, GenerationError, suggest
from ..version import __version__
from . import console

PROGRAM = "gen-functionalization"
CLEAN, FINDINGS, FAILED, INTERRUPTED = 0, 1, 2, 130

# Name -> its module and its line in the help.
COMMANDS = {
    "generate": ("generate", "write the kernels (the default command)"),
    "build": ("build", "generate, and compile the C++ into a library"),
    "list": ("listing", "show each operator's kind and kernel"),
    "explain": ("explain", "show what becomes of one operator, and why"),
    "diff": ("diff", "compare two schema files by meaning"),
    "audit": ("audit", "find the views and mutations that reach a backend"),
    "dump": ("dump", "write the schema file of a library, from the dispatcher"),
    "verify": ("verify", "run a program, and find the schemas that are false"),
    "path": ("path", "print where the CMake module or the templates are"),
}
_ERROR_FORMATS = ("text", "json", "github")


class _Parser(argparse.ArgumentParser):
    def _print_message(self, message: str, file: object = None) -> None:
        console.write(message)  # Help and the version, which may meet a closed pipe.

    def error(self, message: str) -> NoReturn:
        remedy = f"see `{self.prog} --help`"
        if message.startswith("unrecognized arguments: "):
            word = message.split(" ")[2].partition("=")[0]
            options = [o for action in self._actions for o in action.option_strings]
            remedy = suggest(word, [*options, *COMMANDS], remedy)
            if word in COMMANDS:
                remedy = f"the command comes first: `{PROGRAM} {word} ...`"
        raise GenerationError.of("bad-option", message, remedy)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 clean, 1 findings, 2 could not run."""
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        console.prepare()
        gc.disable()
    diagnostics = Diagnostics()
    arguments = argparse.Namespace(
        error_format=_error_format_in(words), no_warn=[], command_line=words
    )
    try:
        status = _run(words, arguments, diagnostics)
        status = max(status, FINDINGS if diagnostics.errors else CLEAN)
    except GenerationError as error:
        if error.diagnostics is not diagnostics:
            diagnostics.items += error.diagnostics.items
            diagnostics.sources |= error.diagnostics.sources
        status = FAILED
    except MemoryError:
        diagnostics.error("file-limit", "out of memory", "use smaller inputs")
        status = FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        sys.excepthook(*sys.exc_info())
        console.note(f"{PROGRAM}: this is a bug in the generator; please report it")
        status = FAILED
    console.report(diagnostics, arguments.error_format, arguments.no_warn)
    if argv is None:
        gc.freeze()  # Spares the interpreter a last walk over all that the run made.
    return status


def _run(
    words: list[str], arguments: argparse.Namespace, diagnostics: Diagnostics
) -> int:
    is_named = bool(words) and words[0] in COMMANDS
    command = words[0] if is_named else "generate"
    module = import_module(f".{COMMANDS[command][0]}", __package__)
    parser = _Parser(
        prog=f"{PROGRAM} {command}" if is_named else PROGRAM,
        description=module.__doc__,
        epilog=_epilog(module.EXAMPLES, lists_commands=not is_named),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.add_arguments(parser)
    _add_common_arguments(parser)
    if not words:
        console.note(parser.format_help())
    parser.parse_args(words[is_named:], arguments)
    for path in getattr(arguments, "yaml", None) or ():
        if not is_named and path in COMMANDS and not os.path.exists(path):
            parser.error(f"unrecognized arguments: {path}")
    status: int = module.run(arguments, diagnostics)
    return status


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version", action="version", version=f"{PROGRAM} {__version__}"
    )
    group = parser.add_argument_group("diagnostics")
    group.add_argument(
        "--error-format", choices=_ERROR_FORMATS, help="the form of errors and warnings"
    )
    group.add_argument(
        "--no-warn",
        action="append",
        choices=sorted(WARNINGS),
        metavar="CODE",
        help="silence a warning: %(choices)s",
    )


def _error_format_in(words: list[str]) -> str:
    """Known before parsing, so that a faulty command line is reported in it too."""
    line = f" {' '.join(words)} ".partition(" -- ")[0].replace("=", " ") + " "
    return next((f for f in _ERROR_FORMATS if f" --error-format {f} " in line), "text")


def _epilog(examples: str, *, lists_commands: bool) -> str:
    parts = [f"examples:\n{examples.strip(chr(10))}"]
    if lists_commands:
        rows = [f"  {name:<10}{line}" for name, (_, line) in COMMANDS.items()]
        parts.insert(0, "\n".join(["commands (each has its own --help):", *rows]))
    return "\n\n".join([*parts, "exit status: 0 clean, 1 findings, 2 could not run"])
