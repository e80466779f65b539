"""`python -m benchmarks.fit FOLDER` prints the validation, and checks the committed constants."""

import argparse
import math
from pathlib import Path

from benchmarks.fit import report
from benchmarks.fit.fitting import Fitted, by_entry, fit, held_out_errors
from benchmarks.fit.rows import Row, read
from benchmarks.fit.step import price_step
from vllm_ascend_mtp.simulator.clock import fitted as committed


def stale(fitted: Fitted, rows: list[Row]) -> list[str]:
    """By prices, since another machine's fit may end a digit away."""
    names = {(chip, name) for chip in fitted for name in committed.FITTED.get(chip, {})}
    names ^= by_entry(rows).keys()
    for row in rows:
        if old := committed.FITTED.get(row.chip, {}).get(row.entry):
            new = fitted[row.chip][row.entry]
            if not math.isclose(
                old.microseconds(row.work), new.microseconds(row.work), rel_tol=0.02
            ):
                names.add((row.chip, row.entry))
    return sorted(f"{name} on {chip}" for chip, name in names)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("folder", type=Path, help="kernels.csv, collectives.csv and glm5-step.csv")
    parser.add_argument("--write", action="store_true", help="replace the committed constants")
    arguments = parser.parse_args()
    try:
        tables = read(arguments.folder)
        totals = price_step(arguments.folder / "glm5-step.csv", tables.fitted)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except KeyError as error:
        parser.error(f"{arguments.folder} has no rows for the entry {error}.")
    errors = {key: held_out_errors(rows) for key, rows in by_entry(tables.fitted).items()}
    fitted = fit(tables.fitted, errors)
    print(
        report.classes(tables, errors),
        report.step(totals),
        report.checks(tables, fitted),
        report.left_out(tables),
        sep="\n\n",
    )
    if arguments.write:
        Path(committed.__file__).write_text(report.module(fitted))
    elif names := stale(fitted, tables.fitted):
        parser.exit(1, f"These tables do not give the committed {', '.join(names)}.\n")


if __name__ == "__main__":
    main()
