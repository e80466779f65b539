"""Tries the fused operators on the device, before any layer is built."""
