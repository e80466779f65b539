"""From a saved expert load to the skew that the clock prices."""

from __future__ import annotations

from pathlib import Path

from vllm.config import VllmConfig

from vllm_ascend_mtp.balance.config import BalanceSettings, layout_of, starting_placement
from vllm_ascend_mtp.balance.files import read_load
from vllm_ascend_mtp.balance.placement import by_rank, imbalance
from vllm_ascend_mtp.config.model_traits import why_experts_stay


def skews(config: VllmConfig, path: Path) -> tuple[float, float | None]:
    """The skew at start-up. With a placement file, also the skew in the default order."""
    if reason := why_experts_stay(config):
        raise ValueError(f"--expert-load cannot be used. {reason}.")
    (counted, tokens, _), layout = read_load(path), layout_of(config)
    if (counted.experts, counted.target_layers) != (layout.experts, layout.target_layers):
        raise ValueError(
            f"{path} counts {counted.target_layers} layers of {counted.experts} experts, and the "
            f"model has {layout.target_layers} of {layout.experts}."
        )
    layout.check()
    layers = min(counted.layers, layout.layers)
    in_order = imbalance(by_rank(tokens[:layers], layout.in_order()[:layers], layout.ranks))
    parallel = config.parallel_config
    if not (parallel.enable_eplb and BalanceSettings.of(config).expert_placement_path):
        return max(in_order, 1), None
    placed = by_rank(tokens[:layers], starting_placement(config)[:layers], layout.ranks)
    return max(imbalance(placed), 1), max(in_order, 1)
