"""Run the installed command, as a user or a build does."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = Path(sysconfig.get_path("scripts"))
COMMAND = str(SCRIPTS / "gen-functionalization")
NAME = "RegisterFunctionalizationEverything"

LIBRARY = """\
- func: lib::scale_(Tensor(a!) x, float factor=2.0) -> Tensor(a!)
- func: lib::norm(Tensor! out, Tensor x, str mode="rms") -> ()
- func: lib::heads(Tensor(a) x, int count) -> Tensor(a)
- func: lib::pure(Tensor x) -> Tensor
"""


def snippets(page, language):
    """The code blocks of a page of the manual."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run(*words, status=0, env=None, **options):
    """Run a program with this environment's scripts on PATH, and check its status."""
    path = f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [str(word) for word in words],
        env={**os.environ, "PATH": path, **(env or {})},
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        encoding="utf-8",
        check=False,
    )
    assert result.returncode == status, f"{result.stdout}\n{result.stderr}"
    return result


def gen(*words, **options):
    result = run(COMMAND, *words, **options)
    assert "Traceback" not in (result.stderr or "")
    return result


def python(*words, **options):
    return run(sys.executable, *words, **options)


def contents(folder):
    """Every file below a folder but bytecode, by relative path."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(Path(folder).rglob("*"))
        if path.is_file() and path.suffix != ".pyc"
    }


def times(folder, pattern="*"):
    paths = filter(Path.is_file, Path(folder).rglob(pattern))
    return {path: path.stat().st_mtime_ns for path in paths}


def touched(folder, before, pattern="*"):
    """Names of the files that are new or rewritten since `before = times(...)`."""
    now = times(folder, pattern)
    return sorted(path.name for path in now if now[path] != before.get(path))


def pip_install(interpreter, *words):
    """Install with no network and no dependencies."""
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    return run(interpreter, "-m", "pip", "install", "-q", *offline, *words)


def commit_all(folder):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *identity, "commit", "-q", "--no-gpg-sign", "-m", "Add all", cwd=folder)
    return run("git", "rev-parse", "HEAD", cwd=folder).stdout.strip()
