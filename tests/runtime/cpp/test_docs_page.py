"""The snippets of docs/cpp.md."""

import re

import pytest

from harness.command import NAME, ROOT
from harness.isolation import isolated

PAGE = (ROOT / "docs" / "cpp.md").read_text("utf-8")


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.slow
def test_the_example_prints_what_its_comment_says(aten_library):
    (command,), (source,) = snippets("sh"), snippets("python")
    assert command.startswith("gen-functionalization build --aten -o ")
    path = f"{command.split()[-1]}/{aten_library.name}"

    def printed():
        lines = []
        exec(source.replace(path, str(aten_library)), {"print": lines.append})
        return list(map(str, lines))

    assert isolated(printed) == re.findall(r"# (.*)", source)


def test_the_kernel_is_the_generated_one(aten_dir):
    assert snippets("cpp")[0] in (aten_dir / f"{NAME}.cpp").read_text()
