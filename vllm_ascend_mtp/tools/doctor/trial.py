"""Runs a case eagerly, then from a graph on new inputs, and compares it with its reference."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vllm_ascend_mtp.graphs import acl, torchair
from vllm_ascend_mtp.graphs.base import Graphs
from vllm_ascend_mtp.tools.doctor.case import Case, Inputs, KeyLengths, Mode, Outputs, Weights
from vllm_ascend_mtp.tools.doctor.report import Result, summarise

# As a share of the reference's largest value. Integers must be equal.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 2e-3}
_INT8_TOLERANCE = 5e-2
# A second replay shows an update that takes effect only once, or one replay late.
_REPLAYED_TRIALS = (1, 2)


class WrongResult(Exception):
    pass


class _DeviceInputs:
    """Buffers that keep their addresses from trial to trial, as a decode step's do."""

    def __init__(self, case: Case, mode: Mode) -> None:
        self._case = case
        self._mode = mode
        self._device_lengths: Tensor | None = None
        self._lengths = acl.HostLengths()
        self._weights: dict[str, Weights] = {}
        self.arguments: Inputs = {}

    def load(self, trial: int) -> Outputs:
        """Load a trial's inputs onto the device, and return the expected outputs."""
        torch.default_generator.manual_seed(trial)
        on_host = self._case.inputs(trial)
        for name, value in on_host.items():
            if isinstance(value, KeyLengths):
                self.arguments.setdefault(name, self._attention(value.values))
            elif isinstance(value, Weights):
                on_host[name] = self._weights.setdefault(name, value)
                if name not in self.arguments:
                    self.arguments[name] = value.prepare(*(t.to("npu") for t in value.tensors))
            elif name in self.arguments:
                self.arguments[name].copy_(value)
            else:
                self.arguments[name] = value.to("npu")
        return self._case.reference(**{name: _widen(value) for name, value in on_host.items()})

    def _attention(self, lengths: list[int]) -> Callable[..., Outputs]:
        if self._mode == "acl":
            self._lengths.values = lengths
            return partial(acl.paged_attention, self._lengths)
        if self._device_lengths is None:
            self._device_lengths = torch.empty(len(lengths), dtype=torch.int64, device="npu")
        return partial(torchair.paged_attention, self._device_lengths.copy_(torch.tensor(lengths)))


@torch.inference_mode()
def try_case(case: Case, mode: Mode = "acl") -> Result:
    inputs, stage = _DeviceInputs(case, mode), "eager"
    try:
        expected = inputs.load(0)
        outputs = _as_tuple(case.run(**inputs.arguments))
        errors = {stage: _compare(case, outputs, expected)}
        if mode in case.graphs:
            stage = "replayed" if mode == "acl" else mode
            graphs = acl.AclGraphs() if mode == "acl" else torchair.TorchairGraphs(cache=None)
            errors[stage] = _replay(case, graphs, inputs, outputs)
    except Exception as error:
        problem = str(error) if isinstance(error, WrongResult) else summarise(error)
        return Result(case.name, "failed", f"{stage}: {problem}", case.remedy)
    detail = ", ".join(f"{error:.1e} {stage}" for stage, error in errors.items())
    return Result(case.name, "ok", f"error {detail}")


def _replay(case: Case, graphs: Graphs, inputs: _DeviceInputs, eager: tuple[Tensor, ...]) -> float:
    outputs = tuple(torch.zeros_like(output) for output in eager)

    def program() -> None:
        for kept, output in zip(outputs, _as_tuple(case.run(**inputs.arguments)), strict=True):
            kept.copy_(output)

    errors = []
    graphs.capture("case", program)
    for trial in _REPLAYED_TRIALS:
        expected = inputs.load(trial)
        graphs.replay("case")
        errors.append(_compare(case, outputs, expected))
    return max(errors)


def _compare(case: Case, outputs: tuple[Tensor, ...], references: Outputs) -> float:
    worst = 0.0
    for index, (output, wanted) in enumerate(zip(outputs, _as_tuple(references), strict=True)):
        if output.shape != wanted.shape:
            raise WrongResult(f"result {index} is {list(output.shape)}, not {list(wanted.shape)}")
        defined = ~wanted.isnan()
        found, wanted = output.cpu()[defined].double(), wanted[defined].double()
        error = float((found - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30))
        tolerance = _INT8_TOLERANCE if case.rounds_to_int8 else _TOLERANCES.get(output.dtype, 0)
        if not error <= tolerance:  # NaN fails too.
            raise WrongResult(f"result {index} is off by {error:.1e} of its largest value")
        worst = max(worst, error)
    return worst


def _widen(value: object) -> object:
    if isinstance(value, Weights):
        return tuple(map(_widen, value.tensors))
    if isinstance(value, Tensor):
        return value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)
    return value


def _as_tuple(outputs: Outputs) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
