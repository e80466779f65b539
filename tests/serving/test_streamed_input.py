"""A turn can end in the middle of a step's accepted drafts, with the next step already running."""

import json

import pytest

from tests.demo_checkpoint import derived
from tests.harness.program import run_module
from tests.matrix.forks import CHILD, FORK
from tests.matrix.trial import judge_of
from tests.serving.streamed_input import SESSIONS, TURNS

pytestmark = pytest.mark.slow


def sessions_of(family, folder, **overrides):
    arguments = derived(family), folder / "out.json", json.dumps(overrides)
    run = run_module("tests.serving.streamed_input", *arguments)
    assert run.returncode == 0, (run.stdout + run.stderr)[-6000:]
    return json.loads((folder / "out.json").read_text())


def test_each_turn_continues_from_the_tokens_that_were_kept(tmp_path):
    sessions = sessions_of("deepseek-v3.2", tmp_path)
    for turns in sessions:
        assert [len(output) for _, output in turns] == [tokens for tokens, _ in TURNS]
    verdict = judge_of("deepseek-v3.2").verdict([turn for turns in sessions for turn in turns], 3)
    assert verdict.within_margin >= 0.995, verdict


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("qwen3.5", {}), ("deepseek-v3", {"fork_token_id": FORK, "child_token_id": CHILD})],
    ids=["recurrent", "forking"],
)
def test_a_model_that_cannot_go_back_refuses_each_session(tmp_path, family, overrides):
    errors = sessions_of(family, tmp_path, **overrides)
    assert len(errors) == SESSIONS
    for error in errors:
        assert "Streaming input cannot be used with a model that forks or has recurrent" in error
