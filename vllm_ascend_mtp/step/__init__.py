"""The decode step: static `[requests, 1 + K]` rows, and graphs for target and drafter."""
