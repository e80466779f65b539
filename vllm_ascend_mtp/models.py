"""The architectures and the speculative method that the plugin adds to vLLM, or replaces."""

MODELS = {
    "InternVLChatModel": "vllm_ascend_mtp.vision.model:InternVLChatModel",
    "Qwen3ForCausalLM": "vllm_ascend_mtp.step.drafters.qwen3:Qwen3ForCausalLM",
}


def register() -> None:
    """The entry point that vLLM calls in each of its processes, whatever the platform."""
    from vllm import ModelRegistry
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    if type(current_platform).__module__ == "vllm_ascend_mtp.platform":
        for architecture, model in MODELS.items():
            ModelRegistry.register_model(architecture, model)
        register_speculative_method("medusa", "vllm_ascend_mtp.step.drafters.medusa.MedusaConfig")
