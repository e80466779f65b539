"""Fits the clock's cost table to tables of measured times, and validates it."""
