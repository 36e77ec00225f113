"""Copies of the released C++ templates, through --templates."""

import shutil
from pathlib import Path

import pytest

from gen_functionalization import Config, generate
from harness import custom_shapes

RELEASED = Path(__file__).parents[2] / "integration/promises/released/templates/cpp"
NAMES = ["kernel.cpp.jinja", "public.h.jinja", "source.cpp.jinja"]


def output(folder, **options):
    generate(Config(output=folder, lang=["cpp"], **options))
    paths = [path for path in folder.rglob("*") if path.suffix in (".cpp", ".h")]
    return {path.relative_to(folder): path.read_text() for path in paths}


@pytest.mark.parametrize(
    ("names", "inputs"),
    [
        (NAMES, {"aten": True}),
        *(
            (names, {"yaml": [custom_shapes.FOLDER / "shapes.yaml"], "shards": 2})
            for names in (NAMES, *([name] for name in NAMES))
        ),
    ],
)
def test_they_give_the_sources_that_the_other_tests_run(tmp_path, names, inputs):
    (tmp_path / "cpp").mkdir()
    for name in names:
        shutil.copy(RELEASED / name, tmp_path / "cpp")
    theirs = output(tmp_path / "theirs", templates=tmp_path, **inputs)
    assert theirs == output(tmp_path / "ours", **inputs)
