"""Which tests share a process, and in what order the processes take them up."""

_SHARED_SERVERS = "serving/*"
# Longest first, so that both processes end on short work. The time by file shows what belongs here.
_LONGEST = (
    "parallel/test_layouts.py",
    "torchair/test_serving.py",
    "matrix/test_cells.py",
    "balance/test_serving.py",
    "preflight/test_real_sizes.py",
    "serving/test_mtp.py",
    _SHARED_SERVERS,
    "transfer/test_layouts.py",
    "parallel/test_machines.py",
    "startup/test_install.py",
    "quantization/test_serving.py",
)


def lane(item):
    """Tests in one lane run one after another in one process, and so can share servers."""
    file = item.nodeid.partition("::")[0].removeprefix("tests/")
    if file == "matrix/every_cell.py":
        return item.callspec.id
    if file.startswith("serving/") and "server" in item.fixturenames:
        return _SHARED_SERVERS
    return file


def longest_first(items):
    """After the longest lanes come those with several ranks, and then those with an engine."""
    lanes = {}
    for item in items:
        lanes.setdefault(lane(item), []).append(item)

    def place(name):
        marks = {mark.name for item in lanes[name] for mark in item.iter_markers()}
        return (*_LONGEST, name).index(name), "ranks" not in marks, "slow" not in marks

    return [item for name in sorted(lanes, key=place) for item in lanes[name]]
