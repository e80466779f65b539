"""Records the plugin on the simulator, then has the vendor's environment check the records."""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance import records
from conformance.runs import RUNS
from conformance.vendor import CHIP
from tests.harness.preloaded import Preloaded

ROOT = Path(__file__).parents[1]
WITHOUT_ENGINE = ("simulator", "doctor", "planted")
_TIMEOUT_S = 1200
_AT_ONCE = 2
_SIMULATED = {
    "VLLM_ASCEND_MTP_SIMULATE": "1",
    "VLLM_ASCEND_MTP_SIM_CHIP": CHIP,
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
    # The engine's core shares this process, which saves importing vLLM once more.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def _start(subject: str, environment: dict[str, str], log: Path) -> Preloaded | subprocess.Popen:
    if subject in RUNS:
        environment = environment | RUNS[subject].environment
        return Preloaded("conformance.recording.engine", [subject], environment, ROOT, log, log)
    command = [sys.executable, "-m", "conformance.recording.simulated", subject]
    with log.open("w") as out:
        return subprocess.Popen(command, env=environment, stdout=out, stderr=out)


def record(subject: str, directory: Path) -> None:
    print(f"Recording {subject}", flush=True)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    paths = {
        "CONFORMANCE_RECORDS": str(directory),
        "VLLM_ASCEND_MTP_SIM_FX_DIR": str(directory),
    }
    log = directory / "log"
    run = _start(subject, os.environ | paths, log)
    try:
        status = run.wait(_TIMEOUT_S)
    finally:
        run.kill()
    if status:
        sys.exit(
            f"{log.read_text(errors='replace')[-6000:]}\nRecording {subject} failed: see {log}"
        )
    launched = {launch["name"] for launch in records.read(directory, "launch")}
    if subject in RUNS and (missing := set(RUNS[subject].must_launch) - launched):
        sys.exit(f"The run {subject} no longer launches {', '.join(sorted(missing))}.")
    if subject in RUNS and (line := RUNS[subject].must_log) not in log.read_text(errors="replace"):
        sys.exit(f"The run {subject} no longer logs {line!r}.")


def main() -> int:
    subjects = [*RUNS, *WITHOUT_ENGINE]
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("work", type=Path, help="holds the vendor's environment, venv/")
    parser.add_argument(
        "--record", nargs="*", choices=subjects, help="record only these again, and keep the rest"
    )
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    if arguments.record is None:
        shutil.rmtree(work / "records", ignore_errors=True)
    vendors = os.environ | {"PYTHONPATH": str(ROOT), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    os.environ.update(_SIMULATED, PYTHONPATH=str(ROOT))
    multiprocessing.set_forkserver_preload(["conformance.recording.preload"])
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        recordings = []
        for subject in subjects:
            side = "planted" if subject == "planted" else "plugin"
            directory = work / "records" / side / subject
            routine = subject not in RUNS or not RUNS[subject].on_request
            if subject in (arguments.record or ()) or (routine and not directory.exists()):
                recordings.append(pool.submit(record, subject, directory))
        for recording in recordings:
            recording.result()
    command = [work / "venv/bin/python", "-m", "conformance.checks", work / "records"]
    return subprocess.run(command, env=vendors, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
