"""Holds the simulator to the vendor's own tests, which are read from checkouts and never copied."""
