"""InternVL: how an image is cut into tiles, and the tower that encodes them."""
