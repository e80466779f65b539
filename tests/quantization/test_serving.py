"""Quantized checkpoints in the engine, judged by a reference that dequantizes the same files."""

import json

import pytest

from tests.harness.layouts import EP, TORCHAIR, TP2, serve
from tests.harness.trial import check_decoding_stays_in_graphs, mixed_jobs, run_trial
from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.reference.quantize import DESCRIPTION, dequantize, quantize

DRAFTS = 3
# Each type in a column-parallel layer, a row-parallel one and the experts, so one server tries all.
EVERY_TYPE = {
    "*.0.mlp.*": "W8A8",
    "*.0.mlp.down_proj": "W8A8_MIX",
    "*.0.self_attn.kv_b_proj": "W8A8_DYNAMIC",
    "*.1.self_attn.*_proj*": "W8A8_MIX",
    "*.1.self_attn.o_proj": "W8A8_DYNAMIC",
    "*.1.mlp.experts.[0-3].*": "W8A8",
    "*.1.mlp.experts.[4-7].*": "W8A8_MIX",
    "*.1.mlp.experts.*.down_proj": "W4A8_DYNAMIC",
    "*.2.mlp.experts.*": "W4A8_DYNAMIC",
    "*.2.mlp.experts.*.down_proj": "FLOAT",
    "*.2.eh_proj": "W8A8_DYNAMIC",
}


class BothJudges:
    """Gives the quantized model's verdict, and keeps the float model's on the same text."""

    def __init__(self, original, quantized):
        dequantize(quantized, quantized.with_name("dequantized"))
        self._judges = Judge(quantized.with_name("dequantized")), Judge(original)

    def verdict(self, *samples):
        verdict, self.float_verdict = (judge.verdict(*samples) for judge in self._judges)
        return verdict


def check(server, original, quantized, ranks):
    judges = BothJudges(original, quantized)
    trial = run_trial(server, judges, DRAFTS, mixed_jobs(DRAFTS, ordinary=3))
    print(judges.float_verdict)
    trial.check()
    unquantized = judges.float_verdict.accepted_per_round
    assert trial.accepted_per_round == pytest.approx(unquantized, rel=0.05)
    check_decoding_stays_in_graphs(server, ranks)


def test_rotated_and_sharded_with_a_description_saved_on_windows(demo_model, tmp_path):
    model = tmp_path / "model"
    quantize(demo_model, model, types=EVERY_TYPE, rotate=True, shards=3)
    entries = json.loads((model / DESCRIPTION).read_text())
    text = json.dumps(dict(reversed(entries.items())), indent=1)
    (model / DESCRIPTION).write_text(text, encoding="utf-8-sig", newline="\r\n")
    with serve(model, DRAFTS) as server:
        check(server, demo_model, model, ranks=1)


def test_torchair_with_a_float_mtp_layer(demo_model, tmp_path):
    model = tmp_path / "model"
    quantize(
        demo_model,
        model,
        "W4A8_DYNAMIC",
        types={"*.0.self_attn.*_proj*": "W8A8", "*.0.mlp.*": "W8A8_MIX"},
        mtp="float",
    )
    with serve(model, DRAFTS, *TORCHAIR) as server:
        check(server, demo_model, model, ranks=1)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("graphs", "mtp"), [((), "undescribed"), (TORCHAIR, "quantized")], ids=["ACL", "torchair"]
)
def test_tp_and_ep(demo_model, tmp_path, graphs, mtp):
    model = tmp_path / "model"
    quantize(demo_model, model, types=EVERY_TYPE, mtp=mtp, mindie_format=True)
    with serve(model, DRAFTS, *TP2, *EP, *graphs, "--quantization", "ascend") as server:
        check(server, demo_model, model, ranks=2)
