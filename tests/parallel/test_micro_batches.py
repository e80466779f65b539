"""`--enable-dbo`: steps in two halves, on two streams of a device that runs late."""

import pytest

from tests.demo_checkpoint import deeper, derived
from tests.harness.command import config_of
from tests.harness.judge import RememberingJudge
from tests.harness.layouts import DCP2, DP2, EP, ON_FIRST_RANK, PCP2, TORCHAIR, TP2, check, serve
from tests.harness.server import LATE, mtp, simulating
from tests.harness.trial import run_trial
from vllm_ascend_mtp.config.micro_batches import micro_batched_sizes
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.reference.language import prompt_ids

DBO = "--enable-dbo", "--dbo-decode-token-threshold", 8
PREFILL_TOO = (
    *("--dbo-prefill-token-threshold", 60, "--long-prefill-token-threshold", 150),
    *("--additional-config", '{"prefill_exchange": "all_to_all"}'),
    *("--worker-extension-cls", "tests.parallel.halves_windows.HalvesWindows"),
)


@pytest.mark.ranks
def test_halves_give_the_same_tokens_and_drafts(demo_model, tmp_path):
    """Under sequence parallelism the second layer with experts begins with scattered states."""

    def collectives_a_decode_step(requests):
        before = server.ask_every_rank("step_ledger")[0]
        prompts = [prompt_ids(9, seed) for seed in range(requests)]
        server.choices(prompts, 60, headers={"X-data-parallel-rank": "0"})
        after = server.ask_every_rank("step_ledger")[0]
        steps, collectives = (after[key] - before[key] for key in ("decode_steps", "collectives"))
        return collectives / steps

    model = deeper(demo_model, tmp_path)
    # With this buffer, only the graphs' tokens are dispatched.
    judge, env = RememberingJudge(model), {LATE: "1", "HCCL_BUFFSIZE": "3"}
    with serve(model, 2, *TP2, *DP2, *EP, *DBO, *PREFILL_TOO, env=env) as server:
        run_trial(server, judge, 2, [(prompt_ids(301, 1), 60)], headers=ON_FIRST_RANK).check()
        assert server.ask_every_rank("halved_passes") == [["alone"]] * 2 + [["idle"]] * 2
        check(server, judge, 2, ranks=4, counts_rows=True)
        assert "beside rows" in set().union(*server.ask_every_rank("halved_passes"))
        names = {graph["name"] for graph in server.rpc("captured_graphs")[0]}
        assert {name for name in names if "halves" in name} == {
            "target_halves_3",
            "target_halves_7",
        }
        if simulating():
            assert collectives_a_decode_step(6) > collectives_a_decode_step(1)


def test_the_threshold_counts_the_drafts_too(demo_model):
    config = config_of(demo_model, *mtp(3), *DP2, *EP, "--enable-dbo", "--max-num-seqs", 16)
    assert micro_batched_sizes(config, [1, 7, 8, 16, 80]) == {8, 16}
    assert not config.parallel_config.use_ubatching


def test_without_graphs_only_prefills_are_halved(demo_model):
    settings = Settings.of(config_of(demo_model, *DP2, *EP, "--enable-dbo", "--enforce-eager"))
    assert (settings.micro_batch_tokens, settings.micro_batch_prefill_tokens) == (0, 512)


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("glm-4", (*DP2, *EP), "a DeepSeek or GLM-5 model"),
        ("deepseek-v3", (*PCP2, *EP), "without PCP"),
        ("deepseek-v3", (*DP2, *EP, *TP2, *DCP2), "without DCP"),
        ("deepseek-v3", DP2, "data and expert parallelism"),
        ("deepseek-v3", (*DP2, *EP, *TORCHAIR), "ACL graphs"),
        ("deepseek-v3", (*DP2, *EP, "--enforce-eager"), "ACL graphs"),
        ("deepseek-v3", (*DP2, *EP, "--pipeline-parallel-size", 2), "pipeline"),
    ],
)
def test_what_cannot_run_in_halves_is_refused(demo_model, family, flags, cause):
    with pytest.raises(ValueError, match=cause):
        config_of(derived(family), *flags, *DBO)
