"""The fork token in each of vLLM's grammar backends, driven as the scheduler drives them."""

import pytest
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_ascend_mtp.branching.grammar import give_child_a_grammar, let_root_fork
from vllm_ascend_mtp.reference.parser.tokens import EOS, FORK, IDS

X, Y = IDS["x"], IDS["y"]


@pytest.fixture(scope="module")
def manager(demo_parser):
    drafts = {"method": "medusa", "num_speculative_tokens": 4}
    arguments = EngineArgs(str(demo_parser), trust_remote_code=True, speculative_config=drafts)
    return StructuredOutputManager(arguments.create_engine_config())


def request(backend):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="xy"))
    params.structured_outputs._backend = backend
    params.update_from_generation_config({}, EOS)
    return Request("branch", [1], params, None)


def allowed(manager, branch, drafts):
    """The tokens that may come first, and those after each draft."""
    rows = manager.grammar_bitmask({"branch": branch}, ["branch"], {"branch": drafts})
    return [
        {token for token in IDS.values() if int(row[token // 32]) >> token % 32 & 1}
        for row in rows[: 1 + len(drafts)]
    ]


@pytest.mark.parametrize("backend", ["xgrammar", "guidance", "outlines"])
def test_a_root_forks_anywhere_and_a_child_only_where_it_may_end(manager, backend):
    root, child = request(backend), request(backend)
    manager.grammar_init(root)
    root.structured_output_request._grammar.result()
    let_root_fork(root, FORK)
    expected = [{X, FORK}, {X, FORK}, {Y, FORK}, {Y, FORK}, {EOS, FORK}]
    for _ in range(2):  # The drafts are rolled back.
        assert allowed(manager, root, [FORK, X, FORK, Y]) == expected
    assert manager.trim_spec_tokens(root, [FORK, X, X, Y]) == [FORK, X, X]
    assert manager.accept_tokens(root, [X, FORK, Y, EOS])

    give_child_a_grammar(child, root, FORK, manager)
    assert manager.trim_spec_tokens(child, [X, FORK, Y]) == [X, FORK]
    for _ in range(2):
        assert allowed(manager, child, [X, Y, FORK])[:3] == [{X}, {Y}, {EOS, FORK}]
    assert manager.accept_tokens(child, [X, Y, FORK])
