"""Gated delta-rule layers, as in Qwen3-Next and Qwen3.5, and the states that they keep."""
