"""Run a page of the manual from top to bottom, in the current folder.

A block whose first line is a comment with only a file's name is saved as that file. `sh`
blocks run in a shell, and `python` blocks in this process, as parts of one program. A block
is left out if the line before it reads `<!-- not run: REASON -->`.
"""

import re
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

_BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(\w*)\n(.*?)^```", re.M | re.S)
_FILE_NAME = re.compile(r"(?:#|//|\{#) ([\w./-]+\.\w+|Makefile)(?: -?#\})?\n")


class Block(NamedTuple):
    language: str
    text: str
    line: int
    file: str | None


def blocks_of(page):
    text = Path(page).read_text("utf-8")
    for match in _BLOCK.finditer(text):
        if not match[1]:
            named = _FILE_NAME.match(match[3])
            line = text.count("\n", 0, match.start(3))
            yield Block(match[2], match[3], line, named and named[1])


def runs(block):
    return block.language in ("sh", "python") and not block.file


def run_page(page):
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in blocks_of(page):
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.text, "utf-8")
        elif block.language == "sh":
            subprocess.run(["sh", "-e", "-c", block.text], check=True)
        elif block.language == "python":
            # A file with the page's line numbers, for tracebacks and for `inspect`.
            source = Path(f".{Path(page).stem}_{block.line}.py").absolute()
            source.write_text("\n" * block.line + block.text, "utf-8")
            sys.path_importer_cache.clear()
            exec(compile(source.read_bytes(), source, "exec"), vars(program))


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    this = sys.modules["__main__"]  # stays alive while the page takes its place
    run_page(sys.argv[1])
