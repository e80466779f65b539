"""The `vllm-ascend-mtp` command. No serving code imports it."""
