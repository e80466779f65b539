"""Estimates how long a device would take, from times that others measured on hardware."""
