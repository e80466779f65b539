"""HCCL's buffers at DeepSeek-V3's width, on shapes alone."""

import json
import subprocess
import sys

import pytest

from benchmarks.models import DEEPSEEK_V3
from vllm_ascend_mtp.compat.process_groups import size_hccl_buffers

PREFLIGHT = """
import sys
from vllm_ascend_mtp import cli
cli.main(sys.argv[1:])
from vllm_ascend_mtp.simulator.hccl import held_bytes
print(held_bytes() >> 20, file=sys.stderr)
"""
FLAGS = (
    "--chip A3 --memory-gib 20 --quantization ascend --enable-expert-parallel --enforce-eager "
    "--data-parallel-size 16 --tensor-parallel-size 2 --max-model-len 512 --context 16 --json "
    "--max-num-seqs 64 --batch 64 --max-num-batched-tokens 1100 "
    '--additional-config {"graph_prefill_tokens":1000}'
)


@pytest.mark.slow
@pytest.mark.simulated
def test_dispatch_gets_the_buffer_that_it_needs_and_other_groups_a_small_one(tmp_path):
    config = tmp_path / "config.json"
    layers = {"num_hidden_layers": 2, "first_k_dense_replace": 0}
    config.write_text(json.dumps(DEEPSEEK_V3 | layers))
    command = [sys.executable, "-c", PREFLIGHT, "preflight", config, *FLAGS.split()]
    run = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(run.stdout)
    assert report["problems"] == []

    # 32 tokens a rank, where HCCL's default buffer holds 26.
    assert "dispatch" in {each["kind"] for each in report["steps"][0]["collectives"]}
    assert run.stderr.count("Graphs of 513 to 532 tokens per rank gather") == 1
    # 512 tokens need 3,839 MB. Of vLLM's groups only TP's and EP's are used.
    held_mb = int(run.stderr.split()[-1])
    assert held_mb == 2 * (3839 + 50 + 200)
    assert report["memory"]["working_bytes"] >> 20 > 2 * 3839


@pytest.mark.parametrize("size", ["0", "1G", ""])
def test_a_size_that_is_no_count_of_megabytes_is_refused(monkeypatch, size):
    monkeypatch.setenv("HCCL_BUFFSIZE", size)
    with pytest.raises(ValueError, match=f"HCCL_BUFFSIZE is '{size}'"):
        size_hccl_buffers()
