"""The architectures that the plugin adds to vLLM, or serves with a class of its own."""

MODELS = {
    "InternVLChatModel": "vllm_ascend_mtp.vision.model:InternVLChatModel",
}


def register() -> None:
    """The entry point that vLLM calls in each of its processes, whatever the platform."""
    from vllm import ModelRegistry
    from vllm.platforms import current_platform

    if type(current_platform).__module__ == "vllm_ascend_mtp.platform":
        for architecture, model in MODELS.items():
            ModelRegistry.register_model(architecture, model)
