"""Converts 16-bit greyscale scans, which Pillow would clip at 255 to an all-white page."""

from typing import Any

import numpy as np
from PIL import Image
from vllm.multimodal.image import convert_image_mode


def convert_at_any_depth(image: Image.Image, *args: Any, **kwargs: Any) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return convert_image_mode(image, *args, **kwargs)
