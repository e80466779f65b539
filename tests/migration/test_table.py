"""Each row of the table does what the page says."""

import logging
import os
import shlex

import pytest
from transformers import DeepseekV3Config

from tests.harness.command import config_of
from tests.migration import page
from tests.migration.commands import drafts, flag, mooncake, ranks
from vllm_ascend_mtp.config.outcomes import Place, recorded
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.config.table import TABLE

DECODE_SERVERS = Settings(graph_prefill_tokens=0)
FLAGS = {
    "--attention-backend": "--attention-backend FLASHINFER",
    "--moe-backend": "--moe-backend triton",
    "--linear-backend": "--kernel-config.linear_backend cutlass",
    "--sparse-indexer-topk-backend": "--sparse-indexer-topk-backend persistent",
    "--gdn-prefill-backend": "--gdn-prefill-backend triton",
    "--monokernel": "--monokernel",
    "--mamba-backend": "--mamba-backend flashinfer",
    "--mamba-prefill-backend": "--mamba-prefill-backend flashinfer",
    "--mamba-ssu-algorithm": "--mamba-ssu-algorithm simple",
    "--kda-prefill-backend": "--kda-prefill-backend triton",
    "--kda-decode-backend": "--kda-decode-backend triton",
    "--mm-encoder-attn-backend": "--mm-encoder-attn-backend FLASH_ATTN",
    "--attention-config": "--attention-config.flash_attn_version 3",
    "--kernel-config": "--kernel-config.step5_attention_backend prims_ts",
    "--dcp-comm-backend": "--dcp-comm-backend ag_rs",
    "--attention-config.use_prefill_query_quantization": (
        "--attention-config.use_prefill_query_quantization true"
    ),
    "--eplb-config.communicator": "--eplb-config.communicator nixl",
    "--eplb-config.enable_migration_batching": "--eplb-config.enable_migration_batching true",
    "--compilation-config.pass_config": flag("compilation", pass_config={"fuse_norm_quant": True}),
}
# These need a pipeline or a pool.
ELSEWHERE = {"--no-async-scheduling", *TABLE[Place.CHUNKS], *TABLE[Place.POOL]}
PIPELINE = (
    f"--pipeline-parallel-size 2 {flag('kv-transfer', **mooncake('producer', 30100, (1, 1)))}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16", num_nextn_predict_layers=1
    ).save_pretrained(folder)
    config_of(folder)  # A process's first config sets up logging anew, without pytest's handler.
    return folder


@pytest.fixture
def said(caplog, monkeypatch):
    """The plugin's log. A test's environment is its own."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(caplog.handler, "filters", [logging.Filter("vllm.ascend_mtp")])
    return caplog


def configure(model, command, **process):
    return config_of(model, *shlex.split(command), **process)


def several(*connectors):
    return flag(
        "kv-transfer",
        kv_connector="MultiConnector",
        kv_role="kv_consumer",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"connectors": connectors},
    )


def outcomes(outcome):
    return {
        place: [
            name
            for name, rule in TABLE[place].items()
            if rule.outcome == outcome and name not in ELSEWHERE
        ]
        for place in Place
    }


def with_every_ignored_setting():
    given = {place: dict.fromkeys(names, True) for place, names in outcomes("ignored").items()}
    os.environ.update(dict.fromkeys(given[Place.ENVIRONMENT], "1"))
    transfer = mooncake("consumer", 30200, decode=(1, 1), **given[Place.TRANSFER])
    nested = {place.value: given[place] for place in (Place.TORCHAIR, Place.BALANCE)}
    parts = [
        flag("additional", **nested, **given[Place.ADDITIONAL]),
        drafts(3, **given[Place.SPECULATIVE]),
        several(transfer),
        *(FLAGS[name] for name in given[Place.FLAGS]),
    ]
    return " ".join(parts)


def test_an_ignored_setting_gets_one_line_and_is_gone(model, said):
    config = configure(model, with_every_ignored_setting())
    config.__post_init__()  # As the engine's own process does.
    assert sorted(said.messages) == sorted(
        f"Ignoring {name} in {place.value}. {TABLE[place][name].text}."
        for place, names in outcomes("ignored").items()
        for name in names
    )
    assert Settings.of(config) == DECODE_SERVERS
    assert not os.environ.keys() & outcomes("ignored")[Place.ENVIRONMENT]
    assert config.attention_config.backend is None
    assert not config.attention_config.use_prefill_query_quantization
    assert config.attention_config.flash_attn_version is None
    kernels = config.kernel_config
    assert (kernels.moe_backend, kernels.linear_backend) == ("auto", "auto")
    assert config.speculative_config.moe_backend is None
    transfer = config.kv_transfer_config
    assert (transfer.kv_connector, transfer.kv_port) == ("MooncakeConnectorV1", 30200)
    assert transfer.kv_load_failure_policy == "recompute"


def test_of_several_api_servers_only_their_launcher_speaks(model, said):
    command = with_every_ignored_setting()
    configure(model, command, _api_process_count=2, _api_process_rank=-1)
    lines = list(said.messages)
    config = configure(model, command, _api_process_count=2, _api_process_rank=0)
    assert said.messages == lines != []
    assert Settings.of(config) == DECODE_SERVERS


def test_a_command_with_nothing_to_migrate_gets_no_line(model, said):
    os.environ |= dict.fromkeys(outcomes("honoured")[Place.ENVIRONMENT], "1")
    layout = f"{ranks(2, 2)} --enable-expert-parallel --fail-on-environ-validation"
    configure(model, f"{drafts(3, enforce_eager=False)} {layout}")
    assert said.messages == []


def test_an_eager_drafter_is_honoured_with_a_hint(model, said):
    config = configure(model, drafts(3, "deepseek_mtp", enforce_eager=True))
    assert (config.speculative_config.method, config.speculative_config.enforce_eager) == (
        "mtp",
        True,
    )
    (hint,) = said.messages
    assert "Removing it would save" in hint
    configure(model, f"{drafts(3, enforce_eager=True)} --enforce-eager")
    assert said.messages == [hint]  # There it would save nothing.


def test_what_is_built_in_is_recorded_without_a_warning(model, said):
    given = {place: dict.fromkeys(names, True) for place, names in outcomes("built in").items()}
    os.environ.update(dict.fromkeys(given[Place.ENVIRONMENT], "1"))
    torchair, transfer = given[Place.TORCHAIR], given[Place.TRANSFER]
    config = configure(
        model,
        f"{flag('additional', torchair_graph_config=torchair, **given[Place.ADDITIONAL])} "
        f"{flag('kv-transfer', **mooncake('consumer', 30200, decode=(1, 1), **transfer))}",
    )
    config.__post_init__()
    assert sorted((entry.name, entry.outcome) for entry in recorded(config)) == sorted(
        (name, "built in") for names in given.values() for name in names
    )
    assert [each for each in said.records if each.levelno > logging.INFO] == []
    assert Settings.of(config) == DECODE_SERVERS


@pytest.mark.parametrize("off", [False, 0, "false", {"enabled": False, "size": 8}])
def test_a_feature_that_we_lack_may_be_switched_off(model, said, off):
    names = [*outcomes("ignored")[Place.ADDITIONAL], *outcomes("refused")[Place.ADDITIONAL]]
    config = configure(model, flag("additional", **dict.fromkeys(names, off)))
    assert (said.messages, Settings.of(config)) == ([], Settings())


@pytest.mark.parametrize(
    ("variables", "keys", "settings"),
    [
        ({"VLLM_ASCEND_ENABLE_MLAPO": "0"}, {}, {"enable_mlapo": False}),
        ({"VLLM_ASCEND_ENABLE_MLAPO": "0"}, {"enable_mlapo": True}, {}),
        ({"VLLM_ASCEND_ENABLE_NZ": "2"}, {}, {"weight_nz_mode": 2}),
        ({"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}, {}, {"enable_flashcomm1": True}),
        ({}, {"enable_shared_expert_dp": True}, {"enable_flashcomm1": True}),
        ({}, {"enable_weight_nz_layout": False}, {"weight_nz_mode": 0}),
        ({}, {"enable_multistream_moe": False}, {"multistream_overlap_shared_expert": False}),
        ({}, {"enable_mc2_hierarchy_comm": True}, {"mc2_comm_alg": "hierarchy"}),
        ({}, {"enable_cpu_binding": "True"}, {"enable_cpu_binding": True}),
    ],
)
def test_another_name_for_a_setting_sets_it(model, said, variables, keys, settings):
    os.environ |= variables
    config = configure(
        model, f"{ranks(1, 2)} --enable-expert-parallel {flag('additional', **keys)}"
    )
    config.__post_init__()
    assert (Settings.of(config), said.messages) == (Settings(**settings), [])


@pytest.mark.parametrize(
    ("variables", "keys", "remedy"),
    [
        ({"VLLM_ASCEND_ENABLE_NZ": "3"}, {}, "Use 0, 1 or 2"),
        ({}, {"enable_cpu_binding": "auto"}, "Use true or false"),
        ({}, {"scheduler_config": True}, "Use an object"),
        ({}, {"scheduler_config": {"enable_kvpp": True}}, "Remove it"),
        ({}, {"ascend_fusion_config": {"fuse_mul_add": True}}, 'Did you mean "fuse_muls_add"?'),
    ],
)
def test_what_an_earlier_release_ignored_is_never_refused(model, said, variables, keys, remedy):
    os.environ |= variables
    config = configure(model, flag("additional", **keys))
    (line,) = said.messages
    assert line.startswith("Ignoring")
    assert remedy in line
    assert Settings.of(config) == Settings()


BALANCED = flag("additional", scheduler_config={"enable_balance_scheduling": True})


@pytest.mark.parametrize(
    ("command", "interval", "ignored"),
    [
        (f"{ranks(2, 1)} {BALANCED}", 4, []),
        (f"{ranks(2, 1)} {BALANCED} --prefill-schedule-interval 9", 9, []),
        (ranks(2, 1), 1, []),
        (BALANCED, 1, ["enable_balance_scheduling"]),
    ],
)
def test_balance_scheduling_sets_vllms_interval(model, command, interval, ignored):
    config = configure(model, command)
    assert config.scheduler_config.prefill_schedule_interval == interval
    assert [entry.name for entry in recorded(config)] == ignored


def test_a_pipeline_takes_its_least_chunk_and_schedules_ahead(model):
    chunks = {"profiling_chunk_config": {"enabled": True, "min_chunk": 512, "smooth_factor": 1.0}}
    config = configure(
        model, f"{PIPELINE} --no-async-scheduling {flag('additional', scheduler_config=chunks)}"
    )
    scheduler = config.scheduler_config
    assert (scheduler.pp_microbatch_min_tokens, scheduler.async_scheduling) == (512, True)
    assert {entry.name: entry.outcome for entry in recorded(config)} == {
        "--no-async-scheduling": "ignored",
        "enabled": "built in",
        "smooth_factor": "ignored",
    }


def test_a_misspelt_variable_gets_a_suggestion(model, said):
    os.environ |= {"VLLM_ASCEND_ENABLE_MALPO": "1", "VLLM_ASCEND_ENABLE_DBO": "1"}
    configure(model, "")
    assert said.messages == [
        "VLLM_ASCEND_ENABLE_MALPO is unknown. Did you mean VLLM_ASCEND_ENABLE_MLAPO?"
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (flag("additional", enable_dsa_pc=True), 'Did you mean "enable_dsa_cp"'),
        *(
            (flag("additional", **{far: True}), f"unknown setting '{far}'. Remove it")
            for far in ("enable_sleep", "enable_prefill_cache", "weight_prefetch_config")
        ),
        (flag("additional", mix_placement=True), "mix_placement .* is not supported. The plugin"),
        (flag("additional", enable_mlapo="maybe"), "enable_mlapo .* is 'maybe'. Use true or false"),
        (flag("speculative", method="mtp"), "has no num_speculative_tokens. Write it as"),
        ("--spec-method mtp", "has no num_speculative_tokens"),
        ("--speculative-config [3]", r"--speculative-config is \[3\]. Use an object"),
        (several("MooncakeConnectorV1"), "connectors are not a list of objects"),
        (
            flag("additional", torchair_graph_config={"enable_multistream_mal": True}),
            'Did you mean "enable_multistream_mla"',
        ),
        (
            flag("additional", torchair_graph_config={"enabled": True, "mode": "reduce-overhead"}),
            "mode in torchair_graph_config is not supported. For ACL graphs, remove",
        ),
        (several(), "has 0. Use one MooncakeConnectorV1"),
        (several(mooncake("consumer", 1), mooncake("consumer", 2)), "takes one.*has 2"),
        *(
            (
                flag("kv-transfer", kv_connector=name, kv_role="kv_producer"),
                f"{name}. is not supported. Use .*MooncakeConnectorV1",
            )
            for name in ("MooncakeHybridConnector", "MooncakeLayerwiseConnector")
        ),
    ],
)
def test_what_is_refused_says_what_to_use(model, command, message):
    with pytest.raises(ValueError, match=message):
        configure(model, command)


def test_the_page_is_current():
    assert page.section("table") == page.table(), page.STALE
