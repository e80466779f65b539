"""A worker's extension that notes which kinds of eager pass ran in halves."""

from vllm_ascend_mtp.step import target

seen = set()
_run_in_halves = target.run_in_halves


def run_in_halves(context, forward, rows, whole, *inputs):
    seen.add("alone" if whole.is_alone else "beside rows" if whole.size else "idle")
    return _run_in_halves(context, forward, rows, whole, *inputs)


target.run_in_halves = run_in_halves


class HalvesWindows:
    def halved_passes(self):
        return sorted(seen)
