"""Weights that several DP ranks share: each holds a part, and works on all their tokens."""
