"""The snippets of docs/cpp.md."""

import re

import pytest

from harness.command import NAME, snippets
from harness.isolation import isolated


@pytest.mark.slow
def test_the_example_prints_what_its_comment_says(aten_library):
    (command,), (source,) = snippets("cpp.md", "sh"), snippets("cpp.md", "python")
    assert command.startswith("gen-functionalization build --aten -o ")
    path = f"{command.split()[-1]}/{aten_library.name}"

    def printed():
        lines = []
        exec(source.replace(path, str(aten_library)), {"print": lines.append})
        return list(map(str, lines))

    assert isolated(printed) == re.findall(r"# (.*)", source)


def test_the_kernel_is_the_generated_one(aten_dir):
    assert snippets("cpp.md", "cpp")[0] in (aten_dir / f"{NAME}.cpp").read_text()
