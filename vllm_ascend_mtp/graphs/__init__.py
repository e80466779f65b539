"""Which shapes to capture, and how to capture and replay them."""
