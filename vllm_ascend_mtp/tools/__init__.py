"""The `vllm-ascend-mtp` command. Nothing that serves imports it."""
