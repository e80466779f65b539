"""Runs both checks, prints what they found, and returns what fails."""

from collections import Counter
from collections.abc import Iterable, Iterator

from conformance.vendor_tests.attention_table import TABLE, judge_table
from conformance.vendor_tests.checkouts import OPS_TRANSFORMER, Absent, Checkouts
from conformance.vendor_tests.entries import WHY_NONE_CAN_AGREE
from conformance.vendor_tests.evidence import Evidence, gather
from conformance.vendor_tests.trial import Outcome, Verdict


def report(operators: Iterable[str], checkouts: Checkouts, large: bool) -> int:
    """Returns the command's exit status."""
    failures = []
    for operator in operators:
        evidence = gather(operator, checkouts, large)
        _print_evidence(evidence)
        failures += evidence.failures()
    if OPS_TRANSFORMER in checkouts:
        failures += _attention_table(checkouts)
    else:
        print("CANN's table of attention calls was not checked: it is in ops-transformer.")
    for failure in failures:
        print(f"FAILED {failure}")
    print(f"Failures: {len(failures)}")
    return int(bool(failures))


def _print_evidence(evidence: Evidence) -> None:
    operator = evidence.operator
    print(operator, flush=True)
    if operator in WHY_NONE_CAN_AGREE:
        print(f"  No test can agree. {WHY_NONE_CAN_AGREE[operator]}")
    for title, outcomes in ("tests", evidence.tests), ("golden functions", evidence.goldens):
        if outcomes:
            print(f"  The vendor's {title}: {_tally(outcomes.values())}")
        for name, (verdict, detail) in outcomes.items():
            if verdict is not Verdict.IRRELEVANT:
                cause = detail and f" ({detail.removeprefix(f'{operator}: ')})"
                print(f"    {verdict.value}: {name}{cause}")


def _attention_table(checkouts: Checkouts) -> Iterator[str]:
    try:
        calls = list(judge_table(TABLE.find(checkouts)))
    except Absent as error:
        yield f"the check of attention calls {error}"
        return
    print(f"CANN's table of {len(calls)} attention calls")
    for title, valid in ("Valid", True), ("Invalid", False):
        print(f"  {title}: {_tally(call.outcome for call in calls if call.valid == valid)}")
    for call in calls:
        if call.valid and call.outcome.verdict is Verdict.REFUSED:
            rule = call.outcome.detail.partition(": ")[2]
            print(f"    stricter than CANN: {call.name} ({rule})")
        if call.outcome.verdict is Verdict.DISAGREES:
            yield f"the simulator accepts the invalid call {call.name}{call.outcome.detail}"


def _tally(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes)
    return ", ".join(f"{each.value} {counts[each]}" for each in Verdict if counts[each])
