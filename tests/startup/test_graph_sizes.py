import json

import pytest

from tests.harness.command import config_of
from tests.harness.server import mtp
from tests.migration.commands import mooncake
from vllm_ascend_mtp.graphs.sizes import default_sizes, graph_sizes


@pytest.mark.parametrize("max_requests", [1, 2, 3, 7, 28, 100, 256, 1000])
def test_every_batch_has_a_graph_with_bounded_padding(max_requests):
    sizes = default_sizes(max_requests)
    assert sizes[-1] == max_requests
    assert len(sizes) <= 2 * max_requests.bit_length()
    for requests in range(1, max_requests + 1):
        padded = min(size for size in sizes if size >= requests)
        assert padded < (2 if requests <= 8 else 1.5) * requests


def asking(*sizes):
    return "--compilation-config", json.dumps({"decode_cudagraph_capture_request_sizes": sizes})


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ((), [1, 2, 4, 8, 12, 16, 32, 48, 80]),
        (asking(4, 1, 2, 4000), [1, 2, 4, 16, 32, 48, 80]),
        (asking(16), [16, 80]),
        (("--additional-config", '{"graph_prefill_tokens": 0}'), [1, 2, 4, 8, 12, 16]),
        (
            ("--kv-transfer-config", json.dumps(mooncake("consumer", 1, (1, 1), (1, 1)))),
            [1, 2, 4, 8, 12, 16],
        ),
        (("--max-num-batched-tokens", 64, *asking(1)), [1, 16, 32]),
    ],
)
def test_the_largest_batch_and_room_for_prompts_join_the_sizes(demo_model, flags, sizes):
    assert graph_sizes(config_of(demo_model, *mtp(3), "--max-num-seqs", 16, *flags)) == sizes


@pytest.mark.parametrize("tokens", [-1, 2.5, "256", True])
def test_the_room_for_prompts_is_a_count(demo_model, tokens):
    with pytest.raises(ValueError, match='"graph_prefill_tokens" is'):
        config_of(demo_model, "--additional-config", json.dumps({"graph_prefill_tokens": tokens}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "sizes", "tokens"),
    [
        ("decode_cudagraph_capture_request_sizes", [96], 256),
        ("decode_cudagraph_capture_request_sizes", [12], 32),
        ("decode_cudagraph_capture_request_sizes", [96], 32),
        ("cudagraph_capture_sizes", [512], 256),
        ("cudagraph_capture_sizes", [128], 256),
        ("cudagraph_capture_sizes", [1, 2], 256),
    ],
)
def test_sizes_that_suit_no_batch_leave_the_graphs_on(demo_model, key, sizes, tokens):
    limits = "--max-num-seqs", 16, "--max-num-batched-tokens", tokens
    config = config_of(demo_model, *mtp(3), *limits, "-cc", json.dumps({key: sizes}))
    config.__post_init__()  # As the engine's own process does.
    assert config.compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"
    assert 16 in graph_sizes(config)
