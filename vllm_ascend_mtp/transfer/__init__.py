"""Disaggregated prefill: a prefill server (P) hands a prompt's cache to a decode server (D)."""
