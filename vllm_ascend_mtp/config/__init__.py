"""Settings, their validation, and the migration of vllm-ascend's settings."""
