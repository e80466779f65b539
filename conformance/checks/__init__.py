"""Runs in the vendor's environment, and holds the records against the real torch_npu."""
