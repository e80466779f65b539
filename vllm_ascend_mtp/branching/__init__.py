"""Forked decoding: a request's branches run side by side, and its client sees one response."""
