"""What fused infer attention accepts, judged from shapes, dtypes and host arguments alone."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.operators.cache import LATENT_DIM, strips_shape
from vllm_ascend_mtp.simulator.operators.contract import FP32, HALF, INT8, INT32, Contract
from vllm_ascend_mtp.simulator.operators.rope import ROPE_DIM

CAUSAL_MASK_SIZE = 2048
CAUSAL_FROM_TOP_LEFT = 2
CAUSAL_FROM_BOTTOM_RIGHT = 3
TREE = 9

_TILING_CHECKS = "CANN ops-transformer, attention/fused_infer_attention_score/op_host"
_COMMON_CHECKER = f"{_TILING_CHECKS}/checkers/common_checker.cpp"
_PAGING_CHECKER = f"{_TILING_CHECKS}/checkers/paged_attention_checker.cpp"
_LENGTH_CHECKER = f"{_TILING_CHECKS}/checkers/actual_seq_len_checker.cpp"
_ROUTING = f"{_TILING_CHECKS}/arch22/fused_infer_attention_score_tiling_v3.cpp"
_INT8_TILING = "CANN ops-transformer, attention/incre_flash_attention/op_host"
_PER_TOKEN_AND_HEAD = 3
_MAX_ABSORBED_QUERIES = 16
_MASK_DTYPES = (torch.bool, torch.int8, torch.uint8)
_COMMON_LAYOUTS = ("BSH", "BSND", "BNSD", "TND")
_ABSORBED_LAYOUTS = (*_COMMON_LAYOUTS, "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD")
_UNABSORBED_LAYOUTS = (*_COMMON_LAYOUTS, "NTD", "BSH_BNSD", "BSND_BNSD", "BNSD_BSND", "NTD_TND")
_PLAIN_LAYOUTS = (*_COMMON_LAYOUTS, "NTD", "BNSD_BSND", "NTD_TND")


@dataclass
class AttentionCall:
    """One call's arguments, under the names of the schema. Constructing it checks them."""

    check: Contract
    query: Tensor
    key: Tensor
    value: Tensor
    query_rope: Tensor | None
    key_rope: Tensor | None
    atten_mask: Tensor | None
    actual_seq_qlen: list[int] | None
    actual_seq_kvlen: list[int] | None
    block_table: Tensor | None
    dequant_scale_query: Tensor | None
    dequant_scale_key: Tensor | None
    dequant_scale_value: Tensor | None
    num_query_heads: int
    num_key_value_heads: int
    softmax_scale: float
    input_layout: str
    sparse_mode: int
    block_size: int
    query_quant_mode: int
    return_softmax_lse: bool

    def __post_init__(self) -> None:
        self.query_layout, _, output_layout = self.input_layout.partition("_")
        self.output_layout = output_layout or self.query_layout
        # Packed layouts concatenate all requests along one token axis.
        self.packed = "T" in self.query_layout
        self.heads = self.num_query_heads
        self.kv_heads = self.num_key_value_heads or self.heads
        self.int8 = self.query.dtype == torch.int8
        # The dtype of the RoPE inputs and of the output.
        self.half_dtype = torch.bfloat16 if self.int8 else self.query.dtype
        self._check_query()
        self._check_scales()
        if self.int8:
            self._check_int8_keys()
        else:
            self._check_keys()
        self._check_head_sizes()
        self._check_lengths()
        if self.block_table is not None:
            self._check_paging(self.block_table)
        if self.int8:
            self._check_int8_mask()
        else:
            self._check_mask()

    @property
    def output_shape(self) -> tuple[int, ...]:
        return _shape(self.output_layout, self.query_sizes, self.value_dim)

    @property
    def split_fuse(self) -> bool:
        """Whether `CheckSpecConditions` sends the call to the kernel for plain packed attention."""
        plain = not self.has_rope and self.head_dim == self.value_dim
        return plain and self.input_layout == "TND" and self.key.dim() == 3

    @property
    def lse_shape(self) -> tuple[int, ...]:
        if not self.return_softmax_lse:
            return (0,)
        return _shape("TND" if self.packed else "BNSD", self.query_sizes, 1)

    def _sizes(self, name: str, tensor: Tensor, layout: str, heads: int) -> dict[str, int]:
        """The tensor's size along each axis of `layout`, with H split into N and D."""
        pattern = [heads if axis == "N" else None for axis in layout]
        self.check.tensor(name, tensor, (self.query.dtype,), pattern, contiguous=True)
        sizes = dict(zip(layout, tensor.shape, strict=True))
        if "H" in sizes:
            hidden = sizes.pop("H")
            self.check.require(
                hidden % heads == 0, "{} must split into {} heads, got {}", name, heads, hidden
            )
            sizes.update(N=heads, D=hidden // heads)
        return sizes

    def _check_query(self) -> None:
        check = self.check
        check.one_of("input_layout", self.query_layout, (*_COMMON_LAYOUTS, "NTD"))
        check.between("num_query_heads", self.heads, 1, 256)
        check.require(
            self.kv_heads > 0 and self.heads % self.kv_heads == 0,
            "num_key_value_heads must divide the {} query heads, got {}",
            self.heads,
            self.kv_heads,
        )
        check.tensor("query", self.query, HALF + INT8)
        self.query_sizes = self._sizes("query", self.query, self.query_layout, self.heads)
        self.head_dim = self.query_sizes["D"]
        self.has_rope = self.query_rope is not None
        self.absorbed = self.has_rope and self.head_dim == LATENT_DIM
        self.single_query = self.query_sizes.get("S") == 1
        check.require(
            self.has_rope == (self.key_rope is not None),
            "query_rope and key_rope must be given together",
        )
        if self.query_rope is None:
            check.require(
                self.input_layout in _PLAIN_LAYOUTS,
                "input_layout without rope must be one of {}, got {!r}",
                _PLAIN_LAYOUTS,
                self.input_layout,
                source=_COMMON_CHECKER,
            )
        else:
            check.one_of("the head size with rope", self.head_dim, (128, LATENT_DIM))
            layouts = _ABSORBED_LAYOUTS if self.absorbed else _UNABSORBED_LAYOUTS
            check.one_of("input_layout for this head size", self.input_layout, layouts)
            check.tensor("query", self.query, HALF + INT8, nonempty=True)
            shape = _shape(self.query_layout, self.query_sizes, ROPE_DIM)
            check.tensor("query_rope", self.query_rope, (self.half_dtype,), shape, contiguous=True)
        if self.input_layout == "BNSD_BSND":
            check.require(not self.single_query, "BNSD_BSND needs more than one query token")

    def _check_scales(self) -> None:
        check = self.check
        check.one_of("query_quant_mode", self.query_quant_mode, (_PER_TOKEN_AND_HEAD * self.int8,))
        for name, shape in (("query", self.query.shape[:-1]), ("key", (1,)), ("value", (1,))):
            name = f"dequant_scale_{name}"
            scale = getattr(self, name)
            check.require(
                (scale is not None) == self.int8,
                "{} must come with an int8 query, and must be None otherwise",
                name,
            )
            if scale is not None:
                check.tensor(name, scale, FP32, shape, contiguous=True)

    def _check_int8_keys(self) -> None:
        check = self.check
        if not self.absorbed or self.block_table is None or self.key_rope is None:
            raise check.error("int8 is for absorbed MLA over a paged cache", _INT8_TILING)
        check.simulated("the layout of an int8 query", self.query_layout, ("BSND", "TND"))
        check.require(
            self.block_size == 128,
            "block_size must be 128 for int8, got {}",
            self.block_size,
            source=_INT8_TILING,
        )
        blocks = len(self.key)
        for name, cache, dtype, width in (
            ("key", self.key, torch.int8, LATENT_DIM),
            ("value", self.value, torch.int8, LATENT_DIM),
            ("key_rope", self.key_rope, torch.bfloat16, ROPE_DIM),
        ):
            shape = blocks, 1, *strips_shape(self.block_size, width, dtype)
            check.tensor(name, cache, (dtype,), shape, contiguous=True, nonempty=True)
        self.key_layout, self.value_dim = "strips", LATENT_DIM
        self.key_sizes = {"B": blocks, "S": self.block_size}

    def _check_keys(self) -> None:
        check = self.check
        self.key_layout = self.query_layout
        if self.block_table is not None:
            # In a cache, B counts blocks and S is the block size.
            self.key_layout = "BNSD" if self.key.dim() == 4 else "BSH"
        self.key_sizes = self._sizes("key", self.key, self.key_layout, self.kv_heads)
        self.value_dim = self._sizes("value", self.value, self.key_layout, self.kv_heads)["D"]
        dtype = (self.query.dtype,)
        key_shape = _shape(self.key_layout, self.key_sizes, self.head_dim)
        check.tensor("key", self.key, dtype, key_shape, nonempty=self.has_rope)
        value_shape = _shape(self.key_layout, self.key_sizes, self.value_dim)
        check.tensor("value", self.value, dtype, value_shape)
        if self.key_rope is not None:
            rope_shape = _shape(self.key_layout, self.key_sizes, ROPE_DIM)
            check.tensor("key_rope", self.key_rope, dtype, rope_shape, contiguous=True)

    def _check_head_sizes(self) -> None:
        check = self.check
        dims = (self.head_dim, self.value_dim)
        check.require(
            16 <= self.head_dim <= 512 and self.head_dim % 16 == 0,
            "the head size must be a multiple of 16 up to 512, got {}",
            self.head_dim,
        )
        if self.absorbed:
            check.one_of("absorbed MLA's query heads", self.heads, (1, 2, 4, 8, 16, 32, 64, 128))
            check.one_of("absorbed MLA's key heads", self.kv_heads, (1,))
        else:
            check.between("query heads per key head", self.heads // self.kv_heads, 1, 64)
        if self.has_rope or not self.packed:
            check.require(dims[0] == dims[1], "key and value must share a head size, got {}", dims)
        elif self.split_fuse and self.block_table is None:
            check.require(
                self.head_dim <= 256,
                "the head size of a packed call must be at most 256, got {}",
                self.head_dim,
                source=_ROUTING,
            )
        else:
            legal = [(128, 128), (192, 128)]
            if self.heads == self.kv_heads and self.input_layout == "TND":
                legal.append((64, 64))
            check.one_of("the (key, value) head sizes of this packed call", dims, legal)
        if self.packed and not self.absorbed and (self.has_rope or dims == (192, 128)):
            check.require(
                self.query.dtype == torch.bfloat16,
                "MLA prefill must be bfloat16, got {}",
                self.query.dtype,
                source=_TILING_CHECKS,
            )

    def _check_lengths(self) -> None:
        check = self.check
        query_list, kv_list = self.actual_seq_qlen, self.actual_seq_kvlen
        paged = self.block_table is not None
        check.require(kv_list or not paged, "actual_seq_kvlen is required with a block table")
        if self.packed:
            if not query_list or not kv_list:
                raise check.error("a packed layout needs actual_seq_qlen and actual_seq_kvlen")
            self.batch = len(query_list)
            check.between("the number of requests", self.batch, 1, 4096)
            check.require(
                len(kv_list) == self.batch,
                "actual_seq_kvlen must have {} entries like actual_seq_qlen, got {}",
                self.batch,
                len(kv_list),
            )
        else:
            self.batch = self.query_sizes["B"]
            check.between("the batch", self.batch, 0, 65536)
            check.require(
                paged or self.key_sizes["B"] == self.batch,
                "key must have the query's batch of {}, got {}",
                self.batch,
                self.key_sizes.get("B"),
            )
            if self.absorbed:
                self._check_absorbed_queries([self.query_sizes["S"]])
        self.query_lengths: list[int] = []
        self.kv_lengths: list[int] = []
        # Comparing symbolic lengths would make Dynamo recompile for each; the launch checks them.
        traced = (*(query_list or ()), *(kv_list or ()), self.batch) if check.shapes_only else ()
        if not any(isinstance(length, torch.SymInt) for length in traced):
            self._read_lengths(query_list or [], kv_list or [])

    def _read_lengths(self, query_list: list[int], kv_list: list[int]) -> None:
        kv_limit = 262144 if self.single_query else 20971520
        if self.packed:
            self.query_lengths = self._steps("actual_seq_qlen", query_list, self.query_sizes["T"])
            if self.absorbed:
                self._check_absorbed_queries(self.query_lengths)
        else:
            self.query_lengths = self._each("actual_seq_qlen", query_list, self.query_sizes["S"])
            if self.single_query:
                # The hardware does not read the list for a single query token.
                self.query_lengths = [1] * self.batch
        if self.block_table is not None:
            self.kv_lengths = self._each("actual_seq_kvlen", kv_list, kv_limit)
        elif self.packed:
            self.kv_lengths = self._steps("actual_seq_kvlen", kv_list, self.key_sizes["T"])
        else:
            self.kv_lengths = self._each("actual_seq_kvlen", kv_list, self.key_sizes["S"])
        self.check.indices("the key length", self.kv_lengths, 0, kv_limit)

    def _steps(self, name: str, totals: list[int], tokens: int) -> list[int]:
        """Per-request lengths from cumulative ones."""
        lengths = [stop - start for start, stop in pairwise([0, *totals])]
        self.check.require(min(lengths) >= 0, "{} must be cumulative, got {}", name, totals)
        self.check.require(
            totals[-1] == tokens,
            "{} must end at T = {}, got {}",
            name,
            tokens,
            totals[-1],
            source=_LENGTH_CHECKER,
        )
        return lengths

    def _each(self, name: str, lengths: list[int], limit: int) -> list[int]:
        """One length per request. An empty list means `limit`, and one entry applies to all."""
        if len(lengths) <= 1:
            lengths = (lengths or [limit]) * self.batch
        self.check.require(
            len(lengths) >= self.batch,
            "{} must have 1 or at least {} entries, got {}",
            name,
            self.batch,
            len(lengths),
        )
        lengths = lengths[: self.batch]
        self.check.indices(name, lengths, 0, limit)
        return lengths

    def _check_absorbed_queries(self, lengths: list[int]) -> None:
        self.check.require(
            max(lengths) <= _MAX_ABSORBED_QUERIES,
            "absorbed MLA takes at most 16 query tokens per request, got {}",
            max(lengths),
            source="torch_npu/_op_plugin_docs.py, npu_fused_infer_attention_score_v2",
        )

    def _check_paging(self, table: Tensor) -> None:
        check, size = self.check, self.block_size
        check.tensor("block_table", table, INT32, (self.batch, None), contiguous=True)
        check.require(
            size == self.key_sizes["S"],
            "block_size must be the cache's {}, got {}",
            self.key_sizes["S"],
            size,
        )
        step, most = 16, 1024
        if not (self.has_rope or self.packed or self.head_dim in (64, 128)):
            # CANN's source allows 1024 with several query tokens, but its docs allow only 512.
            step, most = 16 if self.single_query else 128, 512
        check.require(
            size in range(step, most + 1, step),
            "block_size must be a multiple of {} up to {}, got {}",
            step,
            most,
            size,
            source=_PAGING_CHECKER,
        )
        if self.key_layout == "BSH":
            check.between("the width of a 3-D cache", self.key.shape[2], 1, 65535)
        elif not self.int8:
            check.one_of("the query layout with a 4-D cache", self.query_layout, ("BNSD", "TND"))
            check.require(
                self.absorbed or not self.packed or self.heads != self.kv_heads,
                "packed MHA needs a [blocks, block_size, N * D] cache, got {}",
                self.key.shape,
            )
        if self.single_query:
            check.between("the cache's element count", self.key.numel(), 0, 2**31 - 1)
        longest = max(self.kv_lengths, default=0)
        check.require(
            table.shape[1] * size >= longest,
            "block_table must cover {} tokens, got {} blocks of {}",
            longest,
            table.shape[1],
            size,
        )

    def _check_int8_mask(self) -> None:
        """This kernel takes no full mask. A tree mask covers as many last keys as it has rows."""
        check, mode, mask = self.check, self.sparse_mode, self.atten_mask
        modes = (0,) if self.single_query else (CAUSAL_FROM_BOTTOM_RIGHT, TREE)
        if self.packed:
            check.simulated("sparse_mode", mode, modes := (0, CAUSAL_FROM_BOTTOM_RIGHT))
        check.require(
            mode in modes and (mask is None) == (mode == 0),
            "int8 queries of this shape take a sparse_mode of {}, with a mask unless it is 0",
            modes,
            source=_INT8_TILING,
        )
        self.causal = mode == CAUSAL_FROM_BOTTOM_RIGHT
        if mask is None:
            return
        shape: tuple[int, ...] = (CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE)
        if mode == TREE:
            queries = self.query_sizes["S"]
            shape = self.batch, queries, queries
            check.require(
                all(length >= queries for length in self.kv_lengths if length),
                "a tree mask needs at least {} keys in each request, got {}",
                queries,
                self.kv_lengths,
            )
        check.tensor("atten_mask", mask, _MASK_DTYPES, shape, contiguous=True)

    def _check_mask(self) -> None:
        check, mode, mask = self.check, self.sparse_mode, self.atten_mask
        check.one_of("sparse_mode", mode, (0, 1, 2, 3, 4, 9))
        check.simulated("sparse_mode", mode, (0, 1, 2, 3))
        if self.has_rope or self.packed:
            check.one_of("sparse_mode for MLA or a packed layout", mode, (0, 3))
        self.causal = mode in (CAUSAL_FROM_TOP_LEFT, CAUSAL_FROM_BOTTOM_RIGHT)
        # For a single query CANN ignores the mode, but still applies the mask as a full mask.
        check.require(
            not (self.causal and self.single_query and not self.has_rope),
            "sparse_mode {} is ignored for one query token without rope; use mode 0, or TND",
            mode,
        )
        if mask is None:
            check.require(mode == 0, "sparse_mode {} needs atten_mask", mode)
            return
        check.tensor("atten_mask", mask, _MASK_DTYPES, contiguous=True)
        if self.causal:
            template = (*[1] * min(mask.dim() - 2, 2), CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE)
            check.tensor("a causal atten_mask", mask, _MASK_DTYPES, template)
            return
        check.require(not self.packed, "a packed layout takes no atten_mask in sparse_mode 0")
        queries, keys = self.query_sizes["S"], self.key_sizes["S"]
        if self.block_table is not None:
            keys *= self.block_table.shape[1]
        check.require(
            mask.shape[:-1] in ((self.batch, 1, queries), (1, 1, queries), (1, queries))
            and mask.shape[-1] >= keys,
            "a full atten_mask must be [{} or 1, 1, {}, >= {}] and never 2-D, got {}",
            self.batch,
            queries,
            keys,
            mask.shape,
        )


def _shape(layout: str, sizes: dict[str, int], head_dim: int) -> tuple[int, ...]:
    sizes = {**sizes, "D": head_dim, "H": sizes["N"] * head_dim}
    return tuple(sizes[axis] for axis in layout)
