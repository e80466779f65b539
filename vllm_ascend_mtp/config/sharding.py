"""`finegrained_tp_config`: over how many DP ranks each of four kinds of weight is sharded."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from vllm_ascend_mtp.config.refusals import refuse

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

KEY = "finegrained_tp_config"
WHERE = f'--additional-config: "{KEY}"'
ONCE_AT_TOP_LEVEL = "lmhead_tensor_parallel_size", "oproj_tensor_parallel_size"
_VOCABULARY_PADDING = 64


@dataclass(frozen=True)
class ShardSizes:
    """With 0 or 1, each DP rank holds the whole weight."""

    lmhead_tensor_parallel_size: int = 0
    embedding_tensor_parallel_size: int = 0
    oproj_tensor_parallel_size: int = 0
    mlp_tensor_parallel_size: int = 0

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            if type(size) is not int or size < 0:
                raise ValueError(f'{WHERE}: "{name}" is {size!r}. Use a whole number, 0 or more.')

    @property
    def by_part(self) -> dict[str, int]:
        """The group size for each part that is sharded."""
        return {name.partition("_")[0]: size for name, size in asdict(self).items() if size > 1}

    def check(self, config: VllmConfig) -> None:
        if not self.by_part or (model := config.model_config) is None:
            return
        spec = config.speculative_config
        for in_use, obstacle in (
            (not model.is_moe, "a dense model, since its DP ranks do not run in lockstep"),
            (model.is_multimodal_model, "a model that takes images"),
            (getattr(model.hf_text_config, "tie_word_embeddings", False), "a tied embedding"),
            (config.parallel_config.prefill_context_parallel_size > 1, "PCP"),
            (spec and (spec.custom_method or spec.method) != "mtp", "Medusa heads"),
        ):
            if in_use:
                refuse(f"{KEY} is not supported with {obstacle}", f"Remove {KEY}")
        ranks, widths = config.parallel_config.data_parallel_size, _widths(config)
        for part, size in self.by_part.items():
            for what, whole in ("--data-parallel-size", ranks), widths[part]:
                if whole % size:
                    refuse(
                        f"{part}_tensor_parallel_size is {size}, which does not divide {what}, "
                        f"{whole}",
                        "Use a size that divides it",
                    )


def why_without_effect(parallel: ParallelConfig) -> str | None:
    """Why the setting is ignored in this layout, if it is.

    Such commands are too common to refuse.
    """
    if parallel.tensor_parallel_size > 1:
        return "--tensor-parallel-size shards these layers already"
    if parallel.data_parallel_size == 1:
        return "There is no other DP rank to share the layers with"
    return None


def nest_older_spellings(additional: dict[str, Any]) -> None:
    for name in ONCE_AT_TOP_LEVEL:
        size = additional.pop(name, None)
        if size is not None and isinstance(nested := additional.get(KEY, {}), dict):
            additional[KEY] = {name: size} | nested


def _widths(config: VllmConfig) -> dict[str, tuple[str, int]]:
    model = config.model_config
    text, tokens = model.hf_text_config, model.get_vocab_size()
    vocabulary = "the padded vocabulary", tokens + -tokens % _VOCABULARY_PADDING
    head = text.v_head_dim if model.use_mla else model.get_head_size()
    return {
        "lmhead": vocabulary,
        "embedding": vocabulary,
        "oproj": ("the width of attention's output", text.num_attention_heads * head),
        "mlp": ("intermediate_size", text.intermediate_size),
    }
