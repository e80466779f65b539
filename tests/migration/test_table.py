"""Each row of the table does what the page says."""

import logging
import os
import shlex

import pytest
from transformers import DeepseekV3Config

from tests.harness.command import config_of
from tests.migration import page
from tests.migration.commands import drafts, flag, mooncake
from vllm_ascend_mtp.config.migration import TABLE, Place
from vllm_ascend_mtp.config.settings import Settings

DECODE_SERVERS = Settings(graph_prefill_tokens=0)
FLAGS = {
    "--attention-backend": "--attention-backend FLASHINFER",
    "--attention-config.use_prefill_query_quantization": flag(
        "attention", use_prefill_query_quantization=True
    ),
    "--eplb-config.communicator": "--eplb-config.communicator nixl",
    "--eplb-config.enable_migration_batching": "--eplb-config.enable_migration_batching true",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16", num_nextn_predict_layers=1
    ).save_pretrained(folder)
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
        place: [name for name, rule in TABLE[place].items() if rule.outcome == outcome]
        for place in Place
    }


def with_every_ignored_setting():
    given = {place: dict.fromkeys(names, True) for place, names in outcomes("ignored").items()}
    os.environ.update(dict.fromkeys(given[Place.ENVIRONMENT], "1"))
    connectors = [{"kv_connector": name} for name in given[Place.CONNECTORS]]
    connectors.append(mooncake("consumer", 30200, decode=(1, 1), **given[Place.TRANSFER]))
    nested = {place.value: given[place] for place in (Place.TORCHAIR, Place.BALANCE)}
    parts = [
        flag("additional", **nested, **given[Place.ADDITIONAL]),
        drafts(3, **given[Place.SPECULATIVE]),
        several(*connectors),
        *(FLAGS[name] for name in given[Place.FLAGS]),
    ]
    return " ".join(parts)


def test_an_ignored_setting_gets_one_line_and_is_gone(model, said):
    config = configure(model, with_every_ignored_setting())
    config.__post_init__()  # As the engine's own process does.
    assert sorted(said.messages) == sorted(
        f"Ignoring {name} in {place.value}. {TABLE[place][name].note}."
        for place, names in outcomes("ignored").items()
        for name in names
    )
    assert Settings.of(config) == DECODE_SERVERS
    assert not os.environ.keys() & outcomes("ignored")[Place.ENVIRONMENT]
    assert config.attention_config.backend is None
    assert not config.attention_config.use_prefill_query_quantization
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
    configure(model, f"{drafts(3, enforce_eager=False)} --fail-on-environ-validation")
    assert said.messages == []


def test_an_eager_drafter_is_honoured_with_a_hint(model, said):
    config = configure(model, drafts(3, "deepseek_mtp", enforce_eager=True))
    assert (config.speculative_config.method, config.speculative_config.enforce_eager) == (
        "mtp",
        True,
    )
    (hint,) = said.messages
    assert "no longer needed" in hint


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
        (
            flag("additional", torchair_graph_config={"enable_multistream_mal": True}),
            'Did you mean "enable_multistream_mla"',
        ),
        (
            flag("additional", torchair_graph_config={"enabled": True, "mode": "reduce-overhead"}),
            "mode in torchair_graph_config is not supported. For ACL graphs, remove",
        ),
        (several({"kv_connector": "AscendStoreConnector"}), "has 0. Use one MooncakeConnectorV1"),
        (several(mooncake("consumer", 1), mooncake("consumer", 2)), "exactly one.*has 2"),
        *(
            (
                flag("kv-transfer", kv_connector=name, kv_role="kv_producer"),
                f"{name}. is not supported. Use .*MooncakeConnectorV1",
            )
            for name in ("AscendStoreConnector", "MooncakeLayerwiseConnector")
        ),
    ],
)
def test_what_is_refused_says_what_to_use(model, command, message):
    with pytest.raises(ValueError, match=message):
        configure(model, command)


def test_the_page_is_current():
    assert page.FILE.read_text() == page.rewritten(), "Run `python -m tests.migration.page`."
