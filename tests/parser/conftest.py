import pytest

from vllm_ascend_mtp.reference.parser.oracle import Oracle


@pytest.fixture(scope="session")
def oracle(demo_parser):
    return Oracle(demo_parser)
