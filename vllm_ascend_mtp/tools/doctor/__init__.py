"""`vllm-ascend-mtp doctor`: whether this machine can run the plugin, and what to fix if not."""
