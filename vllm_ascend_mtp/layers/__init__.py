"""vLLM's layers on the vendor's fused operators."""


def register() -> None:
    from vllm.model_executor.custom_op import op_registry_oot

    from vllm_ascend_mtp.attention.mla import AscendLatentAttention
    from vllm_ascend_mtp.balance.slots import PlacedExperts
    from vllm_ascend_mtp.layers.activation import AscendSiluAndMul
    from vllm_ascend_mtp.layers.norm import AscendOffsetNorm, AscendRMSNorm
    from vllm_ascend_mtp.layers.rope import AscendRotaryEmbedding
    from vllm_ascend_mtp.layers.vocabulary import AscendEmbedding, AscendLogitsProcessor
    from vllm_ascend_mtp.moe.layer import AscendMoERunner
    from vllm_ascend_mtp.recurrent.layer import AscendDeltaRule
    from vllm_ascend_mtp.vision.attention import AscendTowerAttention

    for layer in (
        AscendDeltaRule,
        AscendEmbedding,
        AscendLatentAttention,
        AscendLogitsProcessor,
        AscendMoERunner,
        AscendOffsetNorm,
        AscendRMSNorm,
        AscendRotaryEmbedding,
        AscendSiluAndMul,
        AscendTowerAttention,
        PlacedExperts,
    ):
        (stock,) = layer.__bases__
        if stock.__name__ not in op_registry_oot:
            stock.register_oot(layer)
