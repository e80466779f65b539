"""The norm before attention, fused with the quantization of its result."""

from vllm_ascend_mtp.config.forms import Form
from vllm_ascend_mtp.kernel_check import plain
from vllm_ascend_mtp.kernel_check.bench import TOKENS, Bench


def norm_to_int8(bench: Bench) -> None:
    if not bench.begin("RMS norm to int8", Form.NORM_TO_INT8):
        return
    x, residual = bench.random(2, TOKENS, bench.hidden)
    norm = bench.norm(bench.hidden)
    rows, scales, total = norm.to_int8(bench.put(x), bench.put(residual))
    wanted = plain.rms_norm(x + residual, norm)
    bench.expect(rows.cpu() * scales.cpu()[:, None], wanted, wanted)
    bench.expect(total, x + residual)
