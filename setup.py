"""Ships templates/ and yaml/, which a checkout keeps at its top."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

RESOURCES = {"templates": "**/*", "yaml": "*.yaml"}


class BuildWithResources(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return  # resources.resource_dir finds them in the checkout.
        package = Path(self.build_lib, "gen_functionalization")
        # Whole folders are read at run time, so no file of an earlier build may stay.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        for folder, pattern in RESOURCES.items():
            for source in filter(Path.is_file, Path(folder).glob(pattern)):
                (package / source).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, package / source)


setup(cmdclass={"build_py": BuildWithResources})
