"""Ships csrc/ inside the package. The simulator compiles it on first use, not here."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithDeviceSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "vllm_ascend_mtp", "simulator", "csrc")
            # A file left by an earlier build would be compiled with the rest.
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("csrc", target)


setup(cmdclass={"build_py": BuildWithDeviceSources})
