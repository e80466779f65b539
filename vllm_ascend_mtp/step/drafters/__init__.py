"""Drafters, as the decode step runs them."""
