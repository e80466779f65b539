"""Flags of the parallel layouts, and the check that each must pass."""

import json

from tests.harness.server import Server, mtp
from tests.harness.trial import CHUNKED, check_decoding_stays_in_graphs, mixed_jobs, run_trial

TP2 = "--tensor-parallel-size", 2
DP2 = "--data-parallel-size", 2, "--api-server-count", 1
DCP2 = "--decode-context-parallel-size", 2
PCP2 = "--prefill-context-parallel-size", 2
EP = ("--enable-expert-parallel",)
BY_BLOCK = "--cp-kv-cache-interleave-size", 128
INT8_LATENT = "--kv-cache-dtype", "int8"
INT8_INDEXER = "--attention-config.indexer_kv_dtype", "int8"
DEEP = "--async-scheduling-depth", 4
EXACT = "--additional-config", '{"lengths": "exact"}'
TORCHAIR = (
    "--additional-config",
    json.dumps({"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [7]}}),
)
# Ranks share two cores here, and every graph size costs each of them a warm-up step.
FEW_GRAPHS = "--compilation-config", json.dumps({"decode_cudagraph_capture_request_sizes": [1, 3]})
ON_FIRST_RANK = {"X-data-parallel-rank": "0"}


def serve(model, drafts, *layout, **options):
    return Server(model, *mtp(drafts), *CHUNKED, *FEW_GRAPHS, *layout, **options)


def check(server, judge, drafts, ranks, counts_rows=False, **options):
    built = server.ask_every_rank("builds")
    run_trial(server, judge, drafts, mixed_jobs(drafts, ordinary=5), **options).check()
    check_decoding_stays_in_graphs(server, ranks, counts_rows)
    assert server.ask_every_rank("builds") == built
