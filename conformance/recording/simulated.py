"""Records what takes no engine: `python -m conformance.recording.simulated SUBJECT`."""

import sys
from contextlib import suppress

import torch

from conformance.recording import recorder
from conformance.records import Writer
from vllm_ascend_mtp.simulator import traits
from vllm_ascend_mtp.simulator.missing_kernels import lacks_kernel


def record_simulator(writer: Writer) -> None:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(("npu::", "air::")):
            base, _, overload = name.partition(".")
            schema = torch._C._get_schema(base, overload)
            path = f"{base.replace('::', '.')}.{overload or 'default'}"
            writer.add("schema", path, schema=str(schema))
    for name in traits.launched_aten_operators():
        base, _, overload = name.partition(".")
        writer.add("refusal", f"aten::{name}", refused=lacks_kernel(base, overload))


def record_doctor(writer: Writer) -> None:
    from vllm_ascend_mtp.tools.doctor.cases import CASES
    from vllm_ascend_mtp.tools.doctor.trial import try_case

    for result in map(try_case, CASES):
        if result.status != "ok":
            raise RuntimeError(f"{result.name}: {result.detail}")


def record_planted(writer: Writer) -> None:
    from conformance import planted

    x = torch.ones(2, 16, dtype=torch.bfloat16, device="npu")
    for mistake in (planted.wrong_keyword, planted.fallback_operator):
        # The simulator refuses both. The vendor's code must do so without its help.
        with suppress(RuntimeError):
            mistake(x)


if __name__ == "__main__":
    recipes = {"simulator": record_simulator, "doctor": record_doctor, "planted": record_planted}
    recipes[sys.argv[1]](recorder.start())
