"""Registers the plugin's models, tool parsers, scheduler and patches in each vLLM process."""

MODELS = {
    "InternVLChatModel": "vllm_ascend_mtp.vision.model:InternVLChatModel",
    "Qwen3ForCausalLM": "vllm_ascend_mtp.step.drafters.qwen3:Qwen3ForCausalLM",
    "Qwen3_5ForConditionalGeneration": "vllm_ascend_mtp.recurrent.models:DenseText",
    "Qwen3_5MoeForConditionalGeneration": "vllm_ascend_mtp.recurrent.models:MoeText",
}
TOOL_PARSERS = {"deepseek_v3": "V3Parser", "deepseek_v31": "V31Parser"}


def register() -> None:
    """The entry point that vLLM calls in each of its processes, whatever the platform."""
    from vllm import ModelRegistry
    from vllm.platforms import current_platform
    from vllm.tool_parsers import ToolParserManager
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    if type(current_platform).__module__ == "vllm_ascend_mtp.platform":
        from vllm_ascend_mtp import scheduler
        from vllm_ascend_mtp.compat import calls, engine, flags, logs, modelslim
        from vllm_ascend_mtp.config.caches import register_int8

        register_int8()
        logs.drop_untrue_lines()
        modelslim.drop_foreign_quantization_config()
        calls.guard_calls()
        flags.refuse_flags_by_name()
        engine.extend_scheduler(scheduler.extended)
        for architecture, model in MODELS.items():
            ModelRegistry.register_model(architecture, model)
        for name, cls in TOOL_PARSERS.items():
            ToolParserManager.register_lazy_module(name, "vllm_ascend_mtp.compat.tool_parsers", cls)
        register_speculative_method("medusa", "vllm_ascend_mtp.step.drafters.medusa.MedusaConfig")
