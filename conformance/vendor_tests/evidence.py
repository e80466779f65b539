"""Gathers what the vendor's tests and golden functions say of one operator."""

import unittest
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from conformance.vendor_tests import goldens
from conformance.vendor_tests.checkouts import Checkouts, custom_op_test, suites_in
from conformance.vendor_tests.entries import KNOWN_DIFFERENCES, TEST_FILES, WHY_NONE_CAN_AGREE
from conformance.vendor_tests.trial import Outcome, Verdict, judge, outcome_of


@dataclass(frozen=True)
class Evidence:
    operator: str
    tests: dict[str, Outcome]
    """The vendor's tests, as they are."""
    goldens: dict[str, Outcome]
    """The vendor's golden functions, given inputs in the product's form."""

    def failures(self) -> Iterator[str]:
        for name, (verdict, detail) in self.tests.items():
            if verdict is Verdict.DISAGREES:
                yield f"{self.operator}: {name} disagrees: {detail}"
        # These calls are the product's own, so the simulator has no excuse for refusing one.
        for name, (verdict, detail) in self.goldens.items():
            if verdict not in (Verdict.AGREES, Verdict.ABSENT):
                yield f"{self.operator}: {name}: {verdict.value.lower()}: {detail}"
        verdicts = {outcome.verdict for outcome in (self.tests | self.goldens).values()}
        if Verdict.AGREES not in verdicts and self.operator not in WHY_NONE_CAN_AGREE:
            yield f"{self.operator}: no test agrees, and no entry says why none can"


def gather(operator: str, checkouts: Checkouts, large: bool) -> Evidence:
    cases = [case for case in goldens.cases() if case.operator == operator]
    return Evidence(
        operator,
        _run_file(operator, checkouts, large) if operator in TEST_FILES else {},
        {case.name: judge(operator, partial(case.run, checkouts), large=True) for case in cases},
    )


def _run_file(operator: str, checkouts: Checkouts, large: bool) -> dict[str, Outcome]:
    source = custom_op_test(TEST_FILES[operator])
    try:
        module = source.load(checkouts)
    except Exception as error:
        return {source.path: outcome_of(error)}
    return {
        name: _explained(name, judge(operator, suite(name).debug, large))
        for suite in suites_in(module)
        for name in unittest.defaultTestLoader.getTestCaseNames(suite)
    }


def _explained(test: str, outcome: Outcome) -> Outcome:
    if outcome.verdict is Verdict.DISAGREES and test in KNOWN_DIFFERENCES:
        return Outcome(Verdict.EXPLAINED, KNOWN_DIFFERENCES[test])
    return outcome
