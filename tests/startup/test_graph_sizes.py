import pytest

from vllm_ascend_mtp.graphs.sizes import covering, default_sizes


@pytest.mark.parametrize("max_requests", [1, 2, 3, 7, 28, 100, 256, 1000])
def test_every_batch_has_a_graph_with_bounded_padding(max_requests):
    sizes = default_sizes(max_requests)
    assert sizes[-1] == max_requests
    assert len(sizes) <= 2 * max_requests.bit_length()
    for requests in range(1, max_requests + 1):
        padded = min(size for size in sizes if size >= requests)
        assert padded < (2 if requests <= 8 else 1.5) * requests


def test_the_largest_batch_joins_the_sizes_asked_for():
    assert covering([4, 1, 2, 4000], max_requests=7) == [1, 2, 4, 7]
    assert covering([], max_requests=3) == [3]
