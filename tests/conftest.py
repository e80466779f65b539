import argparse
import os
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("tests.harness")

import vllm_ascend_mtp  # noqa: E402
from tests.demo_checkpoint import demo_model, demo_parser  # noqa: E402, F401
from tests.harness.lanes import lane, longest_first  # noqa: E402
from tests.harness.server import ENVIRONMENT, LATE, SIMULATE  # noqa: E402

SIMULATOR_TESTS = Path(__file__).parent / "simulator"


def shard(text):
    parts = re.fullmatch(r"([1-9]\d*)/(\d+)", text)
    if not parts or int(parts[1]) > int(parts[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, with I from 1 to N")
    return int(parts[1]), int(parts[2])


def pytest_addoption(parser):
    parser.addoption("--npu", action="store_true", help="run on an Ascend NPU, not the simulator")
    parser.addoption("--late", metavar="SEED", help="run every server on a late simulated device")
    parser.addoption(
        "--shard", metavar="I/N", type=shard, default="1/1", help="the matrix's Ith share of N"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: needs the simulator's rules or counts")
    if config.getoption("npu"):
        del ENVIRONMENT[SIMULATE]
        os.environ.pop(SIMULATE, None)
    if seed := config.getoption("late"):
        ENVIRONMENT[LATE] = seed
    # Or each new process compiles again whatever was installed without its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    torch.set_num_threads(1)  # The other cores are the servers'.
    # vLLM chooses its platform once, when it is first imported.
    os.environ.update(
        {name: ENVIRONMENT[name] for name in ENVIRONMENT.keys() - {"OMP_NUM_THREADS"}}
    )
    if vllm_ascend_mtp.register() is None:
        raise pytest.UsageError("--npu was given, but this machine has no Ascend driver.")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("npu") and collection_path == SIMULATOR_TESTS) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(lane(item)))
        if {"demo_model", "demo_parser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if config.getoption("npu") and item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.skip(reason="needs the simulator"))
    items[:] = longest_first(items)


def pytest_terminal_summary(terminalreporter, config):
    """With `--durations`, the time by file too."""
    if not (shown := config.getoption("durations")):
        return
    seconds = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport):
                seconds[report.fspath] += report.duration
    terminalreporter.section(f"slowest {shown} files, of {seconds.total():.0f}s in all")
    for file, total in seconds.most_common(shown):
        terminalreporter.line(f"{total:.0f}s {file}")


@pytest.fixture(scope="session")
def judge(demo_model):  # noqa: F811
    from tests.harness.judge import RememberingJudge

    return RememberingJudge(demo_model)
