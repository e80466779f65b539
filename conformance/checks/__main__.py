"""`python -m conformance.checks RECORDS`, from the repository's root."""

import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

from conformance import vendor
from conformance.checks import calls, conversion, kernels, names, schemas
from conformance.checks.findings import Finding
from conformance.checks.limits import OUT_OF_REACH, UNCHECKED

_SHOWN_FOR_A_SUBJECT = 3


class Report:
    def __init__(self) -> None:
        self.failures = 0
        self.unchecked: set[tuple[str, str]] = set()

    def expect_none_failed(self, title: str, findings: Iterable[Finding]) -> None:
        passed: set[str] = set()
        problems: dict[str, list[str]] = {}
        for finding in dict.fromkeys(findings):
            gap = finding.subject, finding.detail
            if finding.status == "passed":
                passed.add(finding.subject)
            elif finding.status == "failed":
                problems.setdefault(finding.subject, []).append(finding.detail)
            elif gap in UNCHECKED:
                self.unchecked.add(gap)
            else:
                problem = f"its {finding.detail} cannot be checked, and limits.py does not say so"
                problems.setdefault(finding.subject, []).append(problem)
        count = len(passed - problems.keys())
        self._line(count > 0 and not problems, f"{title}: {count} passed, {len(problems)} failed")
        for subject, details in problems.items():
            for detail in details[:_SHOWN_FOR_A_SUBJECT]:
                print(textwrap.indent(f"{subject}: {detail}", " " * 9))

    def expect_caught(self, title: str, subject: str, findings: Iterable[Finding]) -> None:
        caught = [f for f in findings if f.status == "failed" and f.subject == subject]
        outcome = f"{subject}: {caught[0].detail}" if caught else "it went unnoticed"
        self._line(bool(caught), f"Planted {title}. {outcome}")

    def list_limits(self) -> None:
        for subject, what in UNCHECKED.keys() - self.unchecked:
            self._line(False, f"limits.py lists the {what} of {subject}, which no check met")
        print("\nNot checked:")
        for subject, what in sorted(self.unchecked):
            print(f"- the {what} of {subject}: {UNCHECKED[subject, what]}")
        for limit in OUT_OF_REACH:
            print(f"- {limit}")

    def _line(self, good: bool, text: str) -> None:
        self.failures += not good
        print(f"{'ok' if good else 'FAILED':6} {text}", flush=True)


def main(records: Path) -> int:
    vendor.load()
    plugin, planted, report = records / "plugin", records / "planted", Report()
    sources = [
        file
        for folder in ("vllm_ascend_mtp", "examples", "benchmarks")
        for file in sorted(Path(folder).rglob("*.py"))
        if "simulator" not in file.parts
    ]
    # Out of turn: it must meet torchair as a worker does, and it defines operators for check 2.
    converted = list(conversion.check(plugin))
    report.expect_none_failed("1. Names and their arguments", names.check(sources, plugin))
    report.expect_none_failed("2. Simulated schemas", schemas.check(plugin))
    report.expect_none_failed("3. Recorded calls and their shapes", calls.check(plugin))
    report.expect_none_failed("4. Kernels of launched operators", kernels.check(plugin))
    report.expect_none_failed("4. ATen operators, as simulated", kernels.check_refusals(plugin))
    report.expect_none_failed("5. Conversions from FX to GE", converted)

    norm, mistakes = "torch_npu.npu_rms_norm", [Path("conformance/planted.py")]
    report.expect_caught("keyword, in source", norm, names.check(mistakes, plugin))
    report.expect_caught("keyword, recorded", norm, calls.check(planted))
    report.expect_caught("fallback", "aten::fmax", kernels.check(planted))
    report.list_limits()
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
