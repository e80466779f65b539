"""`LLM.collective_rpc` takes a function as well as a method's name."""

import pytest

from tests.harness.program import run_module


@pytest.mark.slow
def test_a_lambda_or_a_local_function_reaches_the_worker(demo_model):
    env = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    run = run_module("tests.management.functions", demo_model, env=env)
    assert "answers [[40], [126]]" in run.stdout, (run.stdout + run.stderr)[-6000:]
