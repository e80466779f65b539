"""A refusal names what the user typed."""

import pytest
from vllm import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.harness.layouts import TORCHAIR
from vllm_ascend_mtp.compat.calls import ENGINES_OWN, UNSUPPORTED
from vllm_ascend_mtp.compat.flags import FEATURES
from vllm_ascend_mtp.worker.reload.reloader import check_reloadable

PREFILL = "--kv-transfer-config", '{"kv_connector":"MooncakeConnectorV1","kv_role":"kv_producer"}'
ALLOWED = {
    *("reload_weights", "reset_weights", "compute_weight_checksums", "update_config", "profile"),
    *("reset_mm_cache", "reset_encoder_cache", "release_late_interaction_query_cache"),
    *("check_health", "synchronize_device", "apply_model", "annotate_profile"),
    *("has_incomplete_weight_update", "supports_draft_weight_updates", "set_kv_cache_reclaimable"),
    *("next_kv_transfer_poll_time", "extensible_kv_cache_unsupported_reason"),
    "update_environment_variables",
}


def configure(model, *flags):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = parser.parse_args(["--model", str(model), *flags])
    return EngineArgs.from_cli_args(arguments).create_engine_config()


@pytest.mark.parametrize("flag", FEATURES)
def test_a_flag_is_refused_by_its_name(tmp_path, flag):
    with pytest.raises(ValueError, match=f"is not supported. Remove {flag}"):
        configure(tmp_path, flag)


@pytest.mark.parametrize(
    ("flags", "typed"), [(TORCHAIR, "torchair_graph_config"), (PREFILL, "--kv-transfer-config")]
)
def test_a_reload_names_the_setting_that_rules_it_out(demo_model, flags, typed):
    config = configure(demo_model, *flags)
    with pytest.raises(ValueError, match=f"cannot be replaced with {typed}"):
        check_reloadable(config)


def test_each_method_of_vllms_worker_is_refused_or_known_to_be_safe():
    names = {
        name
        for cls in (Worker, WorkerWrapperBase)
        for name in dir(cls)
        if callable(getattr(cls, name)) and not name.startswith(("_", "get_"))
    }
    assert names - ALLOWED - ENGINES_OWN - UNSUPPORTED.keys() == set()
    assert names >= ALLOWED | ENGINES_OWN
