import gc
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from gen_functionalization import Config, GenerationError, check, generate, list_outputs
from harness.command import LIBRARY, NAME, commit_all, python, run


def test_the_api():
    Path("ops.yaml").write_text(LIBRARY)
    config = Config(yaml="ops.yaml", output=Path("out"), lang="python", name="kernels")
    outputs = tuple(list_outputs(config))
    assert check(config).missing == outputs
    result = generate(config)
    assert (result.outputs, result.written, result.diagnostics) == (
        outputs,
        outputs,
        (),
    )
    assert (outputs[0], result.operator_count) == (Path("out/kernels.py"), 4)
    assert check(config).is_clean
    assert generate(config).written == ()

    Path("ops.yaml").write_text(LIBRARY + "- func: lib::f(Tensr x) -> ()")
    with pytest.raises(GenerationError, match=r"ops\.yaml:5:16: error\[unknown-type\]"):
        generate(config)
    (skipped,) = generate(replace(config, keep_going=True)).diagnostics
    assert (skipped.code, skipped.position.line) == ("unknown-type", 5)
    assert gc.isenabled()


def test_every_public_name_can_be_imported():
    exec("from gen_functionalization import *", names := {})
    assert {"Diagnostic", "Drift", "Position", "Result", "build"} <= names.keys()


def test_generating_imports_neither_torch_nor_black():
    program = (
        "import sys, gen_functionalization as g\n"
        "assert not {'yaml', 'jinja2'} & sys.modules.keys()\n"
        "g.generate(g.Config(aten=True, ops=['add*', 'select']))\n"
        "print(sorted({'torch', 'black'} & sys.modules.keys()))"
    )
    assert python("-c", program).stdout == "[]\n"


@pytest.mark.slow
@pytest.mark.long
def test_the_pre_commit_hooks(source_copy, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "ops.yaml").write_text(LIBRARY)
    # As `unsupported` hooks they use this environment, and download nothing.
    hooks = [
        {"id": name, "language": "unsupported", "args": ["--yaml", "ops.yaml"]}
        for name in ("gen-functionalization", "gen-functionalization-check")
    ]
    repo = {"repo": str(source_copy), "rev": commit_all(source_copy), "hooks": hooks}
    (project / ".pre-commit-config.yaml").write_text(yaml.safe_dump({"repos": [repo]}))
    commit_all(project)

    def hook(name, status):
        env = {"PRE_COMMIT_HOME": str(tmp_path / "cache")}
        words = ("-m", "pre_commit", "run", name, "--all-files")
        return python(*words, cwd=project, env=env, status=status).stdout

    assert f"missing: generated/{NAME}.py" in hook("gen-functionalization-check", 1)
    hook("gen-functionalization", 0)
    hook("gen-functionalization-check", 0)
    run("git", "add", ".", cwd=project)
    (project / "ops.yaml").write_text(LIBRARY.replace("factor", "gain"))
    assert "files were modified" in hook("gen-functionalization", 1)
