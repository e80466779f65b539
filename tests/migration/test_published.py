"""vllm-ascend's published commands, configured as typed at their models' real sizes."""

import pytest

from tests.migration import page
from tests.migration.check import verdicts

pytestmark = pytest.mark.slow

# One tutorial has a comma before a closing brace, which vLLM's parser refuses for any plugin.
NOT_JSON = ",}' --"


def test_only_commands_for_another_connector_or_chip_are_refused():
    wrong = [
        (command.source, verdict.refusal)
        for command, verdict in verdicts()
        if bool(verdict.refusal)
        != (command.chip == "950" or "Layerwise" in command.flags or NOT_JSON in command.flags)
    ]
    assert wrong == []


def test_the_page_has_their_counts():
    assert page.section("counts") == page.counts(), page.STALE
