"""The attention layers and their KV caches, built on the vendor's fused operators."""
