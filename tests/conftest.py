import os

import pytest

from tests.demo_checkpoint import demo_model  # noqa: F401
from tests.harness.server import ENVIRONMENT

# vLLM chooses its platform once, when it is first imported.
os.environ.update({name: value for name, value in ENVIRONMENT.items() if name != "OMP_NUM_THREADS"})


@pytest.fixture(scope="session")
def judge(demo_model):  # noqa: F811
    from vllm_ascend_mtp.reference.judge import Judge

    return Judge(demo_model)


def pytest_collection_modifyitems(items):
    for item in items:
        if "demo_model" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
