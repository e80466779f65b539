"""The support table says what start-up does and what has been run."""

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


def test_the_page_is_current():
    assert PAGE.read_text() == RECORD.page(), "Run `make matrix-plan`."


@pytest.mark.slow
def test_start_up_still_refuses_and_accepts_what_was_recorded():
    for pair, reason in RECORD.refused.items():
        assert refusal(smallest_with(pair.split("+"))) == reason
    assert [name for name in RECORD.cells if refusal(Cell.named(name))] == []
