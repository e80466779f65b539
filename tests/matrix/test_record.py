"""The support page says what start-up does and what has been run."""

import subprocess
import warnings

import pytest

from tests.matrix.cells import Cell
from tests.matrix.passes import Pass, passes_on
from tests.matrix.plan import PAIRS, refusal, smallest_with
from tests.matrix.record import PAGE, Record
from tests.matrix.source import commit, source_digest

RECORD = Record.read()


def test_every_pair_has_passed_or_is_refused():
    unknown = [p for p in PAIRS if "+".join(p) not in RECORD.refused and not RECORD.devices_of(p)]
    assert unknown == [], "Run `make matrix-plan matrix`."
    assert RECORD.commits
    if RECORD.source != source_digest():
        warnings.warn(f"The matrix is stale: run `make matrix`. {RECORD.origin()}", stacklevel=1)


def test_only_passes_on_the_same_source_are_counted(tmp_path):
    record = Record({}, {"glm-4": ["npu"], "glm-5.2": ["simulator"]}, "old", ["c1"])
    Pass("glm-4", "simulator", "c2", "new").save(tmp_path)
    Pass("glm-5.2", "simulator", "c1", "old").save(tmp_path)
    record.note("new", passes_on("new", tmp_path))
    assert record == Record({}, {"glm-4": ["simulator"], "glm-5.2": []}, "new", ["c2"])
    record.note("new", [Pass("glm-4", "npu", "c3", "new")])
    assert record.cells["glm-4"] == ["npu", "simulator"]
    assert "commit `c2` or `c3`, whose source has the digest `new`" in record.page()


def test_the_digest_follows_the_product_alone_and_needs_no_history(tmp_path):
    def digest_after_writing(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
        return source_digest(tmp_path)

    names = "vllm_ascend_mtp/step/a.py", "csrc/a.cpp", "docs/a.md"
    python, native, documented = map(digest_after_writing, names)
    assert python != native == documented
    assert commit(tmp_path) == "unknown"
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    assert commit(tmp_path) == "unknown-dirty"


def section(record, title):
    return record.page().partition(f"## {title}")[2].partition("\n## ")[0]


def test_the_page_lists_refused_pairs_under_their_message():
    reason = "it needs a DeepSeek. Remove --enable-dbo or eplb_config."
    record = Record({"glm-4+DBO": reason, "glm-4-lite+DBO": reason}, {})
    assert (
        "| GLM-4 + micro-batches<br>GLM-4 Lite + micro-batches "
        "| it needs a DeepSeek. Remove `--enable-dbo` or `eplb_config`. |"
    ) in section(record, "Refused")


def test_the_page_lists_only_what_does_not_work():
    assert "W8A8 + torchair" not in RECORD.page()
    assert "| `finegrained_tp_config` | " in section(RECORD, "Accepted, but one of the two")
    record = Record({"glm-4+DBO": "no."}, {"glm-4+W8A8": ["simulator"], "glm-4+TP2+EP": []})
    gaps = section(record, "Accepted, but without a recorded pass")
    assert "| GLM-4 + TP |" in gaps
    assert "| `glm-4+TP2+EP` |" in gaps
    assert "| GLM-4 + W8A8 |" not in gaps
    assert "| GLM-4 + micro-batches |" not in gaps


def test_the_page_claims_an_npu_only_for_passes_on_one():
    pairs = len(Cell.named("glm-4").pairs.intersection(PAIRS))
    simulated, real = (Record({}, {"glm-4": [device]}).page() for device in ("simulator", "npu"))
    assert f" {pairs} have passed on the simulator and none on an NPU" in simulated
    assert f" 0 have passed on the simulator and {pairs} on an NPU" in real


def test_the_page_is_current():
    assert PAGE.read_text() == RECORD.page(), "Run `make matrix-plan`."


@pytest.mark.slow
def test_start_up_still_refuses_and_accepts_what_was_recorded():
    for pair, reason in RECORD.refused.items():
        assert refusal(smallest_with(pair.split("+"))) == reason
    assert [name for name in RECORD.cells if refusal(Cell.named(name))] == []
