"""What the owner of a custom library has to commit and review."""

import ast
import sys
from collections import Counter
from pathlib import Path

import pytest

from gen_functionalization import Config, generate
from harness.command import LIBRARY, ROOT, contents, run

VIEW = "- func: lib::heads(Tensor(a) x, int count) -> Tensor(a)\n"
MUTATION = "- func: lib::scale_(Tensor(a!) x) -> ()\n"


def output_for(folder, schemas):
    (folder / "ops.yaml").write_text(schemas)
    generate(Config(yaml=[folder / "ops.yaml"], output=folder / "package"))
    return folder / "package"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    package = output_for(tmp_path_factory.mktemp("small"), LIBRARY)
    (package / "__init__.py").touch()
    return package


@pytest.mark.parametrize("schemas", [MUTATION, VIEW, LIBRARY])
def test_it_has_at_most_25_files(tmp_path, schemas):
    assert len(contents(output_for(tmp_path, schemas))) <= 25


def test_no_name_of_a_joined_room_hides_another(package):
    for path in package.glob("*_runtime/*.py"):
        names = Counter()
        for node in ast.parse(path.read_text()).body:
            targets = getattr(node, "targets", [])
            names.update(t.id for t in targets if isinstance(t, ast.Name))
            names.update([node.name] if hasattr(node, "name") else [])
        assert [name for name, count in names.items() if count > 1] == [], path.name


def test_it_passes_ruff_and_black(package):
    config = Path(ROOT, "pyproject.toml")
    run(sys.executable, "-m", "ruff", "check", "--config", config, package)
    run(sys.executable, "-m", "black", "--check", package)


@pytest.mark.slow
def test_it_passes_mypy_inside_a_package(package):
    # Under the project's settings, torch is in the cache of `make types`. The output gets
    # mypy's defaults, or stricter.
    settings = package.parent / "mypy.ini"
    settings.write_text(
        f"[mypy]\nstrict = true\nuntyped_calls_exclude = torch\n"
        f"cache_dir = {ROOT / '.mypy_cache'}\n"
        "[mypy-package.*]\nallow_untyped_defs = true\nallow_untyped_calls = true\n"
        "allow_untyped_decorators = true\ncheck_untyped_defs = false\n"
        "implicit_reexport = true\nwarn_unused_ignores = false\n"
    )
    run(sys.executable, "-m", "mypy", package, "--config-file", settings, cwd=ROOT)
