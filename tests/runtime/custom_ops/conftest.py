"""Two outputs for shapes.yaml: as it is, and with decompositions for its views."""

import importlib
import sys

import pytest

from gen_functionalization import Config, generate
from harness import custom_shapes

SCHEMAS = [custom_shapes.FOLDER / "shapes.yaml"]


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """Generates a Python module under a name of its own, and imports it."""
    folder = tmp_path_factory.mktemp("custom")

    def generated(name, schemas, **options):
        if isinstance(schemas, str):
            (folder / f"{name}.yaml").write_text(schemas)
            schemas = [folder / f"{name}.yaml"]
        config = Config(
            yaml=schemas, output=folder, name=name, lang=["python"], **options
        )
        generate(config)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    sys.path.append(str(folder))
    yield generated
    sys.path.remove(str(folder))


@pytest.fixture(scope="session")
def plain(generated):
    custom_shapes.define()
    return generated("Shapes", SCHEMAS)


@pytest.fixture(scope="session")
def decomposed(generated):
    custom_shapes.define()
    rules = [custom_shapes.FOLDER / "decompositions.yaml"]
    return generated("DecomposedShapes", SCHEMAS, rules=rules)


@pytest.fixture
def registered(decomposed):
    with decomposed.register(export_variants=True) as registration:
        yield registration
