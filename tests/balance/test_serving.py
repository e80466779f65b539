"""Servers that count, place and move experts, on a demo in which a wrong expert is loud."""

import json
from contextlib import suppress
from itertools import chain

import numpy as np
import pytest
import requests
import torch

from tests.demo_checkpoint import derived
from tests.harness.layouts import DP2, EP, FEW_GRAPHS, TP2, serve
from tests.harness.server import Server, free_port, mtp
from tests.harness.trial import CHUNKED, check_decoding_stays_in_graphs, mixed_jobs, run_trial
from tests.transfer.pair import Routed, together
from vllm_ascend_mtp import cli
from vllm_ascend_mtp.balance.files import read_load, read_placement, write_placement
from vllm_ascend_mtp.balance.placement import Layout, by_rank, imbalance
from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.reference.language import prompt_ids
from vllm_ascend_mtp.reference.quantize import dequantize

pytestmark = [pytest.mark.slow, pytest.mark.ranks]

DRAFTS, EXPERTS, TOP_K = 3, 32, 4
WINDOWS = "--worker-extension-cls", "tests.balance.windows.BalanceWindows"


def skewed(quantized, folder):
    model = derived("deepseek-v3-skewed", quantized)
    dequantize(model, folder / "dequantized")
    return model, Judge(folder / "dequantized")


def additional(**settings):
    return "--additional-config", json.dumps(settings, default=str)


def digests(server):
    """By layer and expert. All of an expert's copies must be the same, byte for byte."""
    found = {}
    for rank in server.ask_every_rank("held_experts"):
        for layer, expert, digest in rank:
            assert found.setdefault((layer, expert), digest) == digest, (layer, expert)
    assert len(set(found.values())) == 2 * EXPERTS
    return found


def settled(server):
    """A request with drafts may leave a step under way, which DP ranks end at different times."""
    server.generate(prompt_ids(2, 0), 1)
    return server


def counted(server):
    read, since = zip(*server.ask_every_rank("counted"), strict=True)
    assert all(each == read[0] for each in read)
    return read[0] + np.sum(since, axis=0)


def check_counts(server, judge, lengths):
    """Prompts in rows and packed ones, one at a time, so that other DP ranks are idle."""
    before, wanted = counted(settled(server)), np.zeros(EXPERTS)

    def note(module, inputs):
        wanted[:] += np.bincount(inputs[1].flatten(), minlength=EXPERTS)

    with judge.target.model.layers[1].mlp.experts.register_forward_pre_hook(note), torch.no_grad():
        for length in lengths:
            server.generate(prompt := prompt_ids(length, seed=1000 + length), 1)
            judge.target(torch.tensor([prompt]))
    target, draft = counted(server) - before
    assert target.sum() == TOP_K * sum(lengths)
    # Of a packed prompt, only the last token reaches the MTP layer's experts.
    in_rows = sum(length if length <= 24 else 1 for length in lengths)
    assert draft.sum() == TOP_K * (in_rows + (DRAFTS - 1) * len(lengths))
    assert abs(target - wanted).sum() <= 0.05 * wanted.sum()  # Rounding settles near ties.


def few_jobs(seed):
    return [(prompt_ids(length, seed + length), 30) for length in (5, 31, 70)]


def test_four_ranks_even_out_a_load_and_serve_while_experts_move(tmp_path):
    model, judge = skewed("W8A8", tmp_path)
    load, record = tmp_path / "load.json", tmp_path / "new" / "placement.json"
    schedule = {"num_redundant_experts": 4, "window_size": 64, "step_interval": 10_000}
    flags = "--enable-eplb", "--eplb-config", json.dumps(schedule), *WINDOWS
    files = {"load_record_path": load, "expert_map_record_path": record}
    flags += additional(eplb_config=files, prefill_exchange="all_to_all")
    with serve(model, DRAFTS, *TP2, *DP2, *EP, *flags) as server:
        built, loaded = server.ask_every_rank("builds"), digests(server)
        check_counts(server, judge, (1, 2, 7, 23, 65, 127, 350, 451, 333))
        server.generate(prompt_ids(50, 0), 80)
        print("Before:", before := server.metric("ascend_expert_imbalance"))
        assert before >= 1.5
        assert server.metric("ascend_experts_moved") == 0

        run_trial(server, judge, DRAFTS, mixed_jobs(DRAFTS, ordinary=0)).check()
        assert (moved := server.metric("ascend_experts_moved")) > 0
        run_trial(server, judge, DRAFTS, mixed_jobs(DRAFTS, seed=1, ordinary=3)).check()
        print("After:", after := server.metric("ascend_expert_imbalance"))
        assert 1 <= after <= 1.15
        assert server.metric("ascend_experts_moved") == moved
        check_decoding_stays_in_graphs(server, ranks=4, counts_rows=True)

        layout, tokens, _ = read_load(load)
        assert layout == Layout(EXPERTS, EXPERTS + 4, 4, 1, 1)
        assert imbalance(by_rank(tokens, read_placement(record, layout), 4)) <= 1.15
        assert cli.main(["balance", str(load), "--output", str(tmp_path / "offline.json")]) == 0

        settled(server).rpc("keep_shuffling", "4")
        run_trial(server, judge, DRAFTS, mixed_jobs(DRAFTS, seed=2, ordinary=0)[:8]).check()
        assert server.metric("ascend_experts_moved") > moved + 10 * EXPERTS
        check_counts(server, judge, (3, 100, 410))
        assert digests(server) == loaded
        assert server.ask_every_rank("builds") == built

        for seed, (fault, is_right) in enumerate(
            [("stale table", False), ("none", True), ("scales left", False)]
        ):
            settled(server).rpc("plant", fault)
            server.generate(prompt_ids(9, seed), 30)  # Until every layer has moved once more.
            verdict = judge.verdict(server.generate_all(few_jobs(seed)))
            print(fault, verdict)
            assert verdict.within_margin >= 0.995 if is_right else verdict.within_margin < 0.9

        server.rpc("plant", "failure")
        with suppress(requests.ConnectionError):
            body = {"prompt": prompt_ids(9, 9), "max_tokens": 200, "ignore_eos": True}
            assert not server.post("/v1/completions", **body).ok
        assert server.wait_until_gone(timeout=90) == []
        assert "experts failed to move: planted after the first weights" in server.log


def side(model, role, *flags, **options):
    transfer = {"kv_connector": "MooncakeConnectorV1", "kv_role": role, "kv_port": free_port()}
    small = *CHUNKED, "--num-gpu-blocks-override", 96, "--kv-transfer-config", json.dumps(transfer)
    return Server(model, *mtp(DRAFTS), *small, *EP, *WINDOWS, *flags, **options)


def test_a_prefill_and_a_decode_server_start_from_files_and_move_int4_experts(tmp_path):
    model, judge = skewed("W4A8_DYNAMIC", tmp_path)
    older, newer = tmp_path / "older.json", tmp_path / "newer.json"
    random = np.random.default_rng(1)
    # Expert 3 has three copies, so one rank holds it twice. P's file leaves out the MTP layer.
    placement = np.array([random.permutation(np.r_[:EXPERTS, 3, 3]) for _ in range(2)])
    write_placement(older, placement[:1], Layout(EXPERTS, EXPERTS + 2, 2, 1, 0), older=True)
    write_placement(newer, placement, Layout(EXPERTS, EXPERTS + 2, 2, 1, 1))
    older_keys = {
        "expert_map_path": older,
        "dynamic_eplb": "true",
        "expert_heat_collection_interval": 8,
        "algorithm_execution_interval": 4,
        "eplb_heat_collection_stage": "prefill",
    }
    # TP alone: both ranks route every token. D's weights are untiled, and P's tiled.
    prefill = side(model, "kv_producer", *TP2, *FEW_GRAPHS, *additional(eplb_config=older_keys))
    settings = additional(
        eplb_config={"mode": "dynamic", "expert_placement_path": newer},
        torchair_graph_config={"enabled": True, "graph_batch_sizes": [7]},
        weight_nz_mode=0,
    )
    # With this buffer D's graphs gather all tokens, where the four ranks dispatch theirs.
    at_once, buffer = ("--eplb-config.use_async", "false"), {"HCCL_BUFFSIZE": "4"}
    decode = side(model, "kv_consumer", *DP2, *settings, *at_once, env=buffer)
    with together(prefill, decode), Routed(prefill, decode) as front:
        for server, wanted in (prefill, [placement[0], np.r_[:EXPERTS, 0, 1]]), (decode, placement):
            held = sorted(chain(*server.ask_every_rank("held_experts")), key=lambda row: row[0])
            assert [expert for _, expert, _ in held] == np.ravel(wanted).tolist()
        built, loaded = decode.ask_every_rank("builds"), digests(decode)
        assert digests(prefill) == loaded
        check_counts(prefill, judge, (2, 23, 200))
        assert judge.verdict(front.generate_all(few_jobs(0))).within_margin == 1

        settled(decode).rpc("keep_shuffling", "6")
        run_trial(front, judge, DRAFTS, mixed_jobs(DRAFTS, ordinary=0)).check()
        check_decoding_stays_in_graphs(decode, ranks=2)
        assert decode.ask_every_rank("builds") == built
        assert digests(prefill) == digests(decode) == loaded
        assert prefill.metric("ascend_experts_moved") > 0
        assert counted(settled(decode)).sum(1).all()
        before = counted(prefill)
        prefill.generate(prompt_ids(6, 6), 30)
        assert (counted(prefill) - before)[0].sum() == TOP_K * 6  # Its decode steps do not count.
