"""The code of `gen_functionalization.aten`: generated once, then read from a cache.

An entry is named after all that the kernels are made from, so it is never out of date.
It is the compiled module behind a checksum, and is put in place by one rename. Processes
therefore need no lock, and an entry that is missing, damaged or someone else's only
means generating again, in memory.
"""

from __future__ import annotations

import marshal
import os
import sys
from contextlib import suppress
from hashlib import sha256
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType

import platformdirs
import torch

from .resources import aten_yaml_beside, resource_dir
from .version import __version__

_CHECKSUM_SIZE = sha256().digest_size


def compiled_kernels() -> CodeType:
    try:
        folder = platformdirs.user_cache_path("gen-functionalization", appauthor=False)
    except RuntimeError:  # The user has no home folder, as in some containers.
        return compile(_generated_text(), "<aten kernels>", "exec", dont_inherit=True)
    name = f"aten-{__version__}-torch-{torch.__version__}-{_digest_of_sources()}"
    source = folder / f"{name}.py"
    entry = folder / f"{name}.{sys.implementation.cache_tag}.bin"
    with suppress(OSError):
        if code := _read(entry):
            return code
    text = _generated_text()
    code = compile(text, source, "exec", dont_inherit=True, optimize=0)
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            _write(source, text.encode())  # for tracebacks and debuggers; it never runs
            data = marshal.dumps(code)
            _write(entry, _checksum(entry, data) + data)
    return code


def _digest_of_sources() -> str:
    """In an editable install, or one from git, they change under one version."""
    package = Path(__file__).parent
    paths = [
        *package.glob("*.py"),
        *package.glob("runtime/*.py"),
        *resource_dir("templates").glob("python/*"),
        *resource_dir("yaml").glob("*.yaml"),
        aten_yaml_beside(Path(torch.__file__).parent),
    ]
    for stage in ("schema", "reader", "analysis", "emit"):
        paths += (package / stage).glob("*.py")
    digest = sha256()
    for path in filter(Path.is_file, sorted(paths)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _generated_text() -> str:
    from .config import Config
    from .diagnostics import Diagnostics
    from .pipeline import make_plan, render_files

    # An entry of a later PyTorch that we cannot read must not take the others with it.
    config = Config(aten=True, lang=["python"], runtime="import", keep_going=True)
    diagnostics = Diagnostics()
    files = render_files(config, make_plan(config, diagnostics), diagnostics)
    return files[f"{config.name}.py"]


def _read(entry: Path) -> CodeType | None:
    if not _is_private(entry.parent.stat()):
        return None
    with entry.open("rb") as file:
        if not _is_private(os.fstat(file.fileno())):
            return None
        checksum, data = file.read(_CHECKSUM_SIZE), file.read()
    return marshal.loads(data) if checksum == _checksum(entry, data) else None


def _checksum(entry: Path, data: bytes) -> bytes:
    """With the path, since the code holds that of its source."""
    return sha256(MAGIC_NUMBER + os.fsencode(entry) + data).digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to it. On Windows the whole cache is the user's."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _write(path: Path, data: bytes) -> None:
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        staged.touch(0o600)
        staged.write_bytes(data)
        staged.replace(path)
