import pytest

from tests.harness.server import Server, mtp
from tests.harness.trial import CHUNKED


@pytest.fixture(scope="session")
def server(demo_model):
    """The main job: K = 3, graphs, async scheduling, prefix caching."""
    with Server(demo_model, *mtp(3), *CHUNKED) as running:
        yield running


@pytest.fixture(scope="session")
def server_without_mtp(demo_model):
    with Server(demo_model, *CHUNKED) as running:
        yield running
