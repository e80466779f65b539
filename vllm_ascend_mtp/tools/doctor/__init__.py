"""`vllm-ascend-mtp doctor`: whether this machine can run the plugin, and what to mend if not."""
