"""Mixtures of experts: routing, the experts, and how tokens reach other ranks."""
