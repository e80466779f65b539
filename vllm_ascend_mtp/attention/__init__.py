"""Attention on the fused operators, under one visibility rule."""
