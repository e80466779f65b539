"""Holds the plugin and its simulator against the vendor's torch-npu wheel, without an NPU."""
