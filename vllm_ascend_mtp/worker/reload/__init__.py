"""Reloads a running model's weights in place, so that its graphs stay valid."""
