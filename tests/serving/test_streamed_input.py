"""A turn can end in the middle of a step's accepted drafts, with the next step already running."""

import json

import pytest

from tests.demo_checkpoint import derived
from tests.harness.program import run_module
from tests.matrix.trial import judge_of
from tests.serving.streamed_input import SESSIONS, TURNS

pytestmark = pytest.mark.slow


def sessions_of(family, folder):
    run = run_module("tests.serving.streamed_input", derived(family), folder / "out.json")
    assert run.returncode == 0, (run.stdout + run.stderr)[-6000:]
    return json.loads((folder / "out.json").read_text())


def test_each_turn_continues_from_the_tokens_that_were_kept(tmp_path):
    sessions = sessions_of("deepseek-v3.2", tmp_path)
    for turns in sessions:
        assert [len(output) for _, output in turns] == [tokens for tokens, _ in TURNS]
    verdict = judge_of("deepseek-v3.2").verdict([turn for turns in sessions for turn in turns], 3)
    assert verdict.within_margin >= 0.995, verdict


def test_a_recurrent_model_refuses_each_session_and_serves_on(tmp_path):
    errors = sessions_of("qwen3.5", tmp_path)
    assert len(errors) == SESSIONS
    for error in errors:
        assert "Streaming input cannot be used with recurrent layers" in error
