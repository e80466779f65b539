"""Norms, SwiGLU, rope, int8 products and the random draw."""

from __future__ import annotations

import torch

from vllm_ascend_mtp.config.forms import Form
from vllm_ascend_mtp.kernel_check import plain
from vllm_ascend_mtp.kernel_check.bench import TOKENS, Bench
from vllm_ascend_mtp.layers.activation import AscendSiluAndMul
from vllm_ascend_mtp.layers.rope import AscendRotaryEmbedding
from vllm_ascend_mtp.quantization.linear import float_weight
from vllm_ascend_mtp.sampling.draw import Draw
from vllm_ascend_mtp.sampling.filters import Filters


def norms(bench: Bench) -> None:
    bench.begin("RMS norm", Form.NORM)
    x, residual = bench.random(2, TOKENS, bench.hidden)
    norm = bench.norm(bench.hidden)
    bench.expect(norm.forward_oot(bench.put(x)), plain.rms_norm(x, norm))
    normed, total = norm.forward_oot(bench.put(x), bench.put(residual))
    bench.expect(normed, plain.rms_norm(x + residual, norm))
    bench.expect(total, x + residual)
    # MLA normalizes a slice of its projection, and GQA normalizes each head.
    width = getattr(bench.text, "q_lora_rank", None) or bench.model.get_head_size()
    x, norm = bench.random(TOKENS, 2 * width), bench.norm(width)
    bench.expect(norm.forward_oot(bench.put(x)[:, :width]), plain.rms_norm(x[:, :width], norm))


def activation(bench: Bench) -> None:
    bench.begin("SwiGLU", Form.SWIGLU)
    x = bench.random(TOKENS, 2 * bench.mlp_width)
    bench.expect(AscendSiluAndMul().forward_oot(bench.put(x)), plain.swiglu(x))


def rope(bench: Bench) -> None:
    bench.begin("Rope", Form.ROPE)
    size, parameters = bench.model.get_head_size(), getattr(bench.text, "rope_parameters", None)
    turning = int(size * (parameters or {}).get("partial_rotary_factor", 1))
    layer = AscendRotaryEmbedding(size, turning, TOKENS, 10.0, True, bench.dtype)
    kv_heads = bench.model.get_num_kv_heads(bench.parallel)
    inputs = (
        torch.arange(TOKENS),
        *(bench.random(TOKENS, n * size) for n in (bench.heads, kv_heads)),
    )
    wanted = layer.forward_static(*inputs, size, turning, layer.cos_sin_cache.float(), True)
    got = layer.to(bench.device).forward_oot(*map(bench.put, inputs))
    for pair in zip(got, wanted, strict=True):
        bench.expect(*pair)


def int8_products(bench: Bench) -> None:
    for name, (inputs, outputs) in _projections(bench).items():
        for prefix in bench.layers_unlike_in(name):
            if bench.config.quant_config.description.linear_form(prefix + name, False) == "float":
                continue
            bench.begin(f"The int8 product of {name}", Form.NZ_WEIGHTS)
            layer, matrix = bench.linear(prefix + name, inputs, outputs)
            # Use inputs that a static layer's input scale represents exactly.
            x = (32 * bench.random(TOKENS, inputs)).round().clamp(-120, 120) / 32
            bench.expect(layer(bench.put(x))[0], matrix(x), x)
            if name.endswith("kv_b_proj"):  # MLA also uses this weight dequantized.
                bench.expect(float_weight(layer), matrix.floats())


def draw(bench: Bench) -> None:
    """Compare sampling with the host's. Equal probabilities keep rounding from changing a token."""
    bench.begin("The random draw")
    vocabulary = bench.model.get_vocab_size()
    logits = torch.full((TOKENS, vocabulary), -torch.inf)
    logits[:, torch.linspace(0, vocabulary - 1, 64).long()] = 0
    seeds = torch.randint(-(2**63), 2**63 - 1, (TOKENS,), generator=bench.generator)
    # In the rows that use top-p, it cuts halfway through a token's probability.
    top_p = torch.where(seeds % 2 == 0, 40.5 / 64, 1.0)[:, None]
    limits = 0 * top_p, torch.full((TOKENS, 1), vocabulary, dtype=torch.int32), top_p

    def drawn_on(device: torch.device) -> torch.Tensor:
        ones, keys = torch.ones(TOKENS, device=device), seeds.to(device)
        positions = (seeds % 2**17).to(device)
        filters = Filters(*(limit.to(device) for limit in limits))
        return Draw(vocabulary, device)(logits.to(device), ones, keys, positions, filters).cpu()

    if not torch.equal(drawn_on(bench.device), drawn_on(torch.device("cpu"))):
        raise RuntimeError("it sampled different tokens than the host did from the same seeds")


def _projections(bench: Bench) -> dict[str, tuple[int, int]]:
    """The input and output width of each projection on this rank."""
    text, hidden, heads = bench.text, bench.hidden, bench.heads
    shards = bench.shards.get("oproj", 1)
    sizes: dict[str, tuple[int, int]] = {}
    for mlp, width in ("mlp", bench.mlp_width), ("mlp.shared_experts", bench.shared_width):
        sizes |= {f"{mlp}.gate_up_proj": (hidden, 2 * width), f"{mlp}.down_proj": (width, hidden)}
    if not bench.model.use_mla:
        size, kv_heads = bench.model.get_head_size(), bench.model.get_num_kv_heads(bench.parallel)
        return sizes | {
            "self_attn.qkv_proj": (hidden, (heads + 2 * kv_heads) * size),
            "self_attn.o_proj": (heads * size // shards, hidden),
        }
    rank, latent, nope = text.q_lora_rank or 0, text.kv_lora_rank, text.qk_nope_head_dim
    return sizes | {
        "self_attn.fused_qkv_a_proj": (hidden, rank + latent + text.qk_rope_head_dim),
        "self_attn.q_b_proj": (rank, heads * (nope + text.qk_rope_head_dim)),
        "self_attn.kv_b_proj": (latent, heads * (nope + text.v_head_dim)),
        "self_attn.o_proj": (heads * text.v_head_dim // shards, hidden),
    }
