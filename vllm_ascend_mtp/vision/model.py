"""vLLM's InternVL, with a processor that can tile by `choose_grid`."""

from collections.abc import Sequence

import torch
from PIL.Image import Image
from typing_extensions import override
from vllm.model_executor.models import internvl
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.transformers_utils.processors.internvl import (
    InternVLChatImageProcessor,
    InternVLChatProcessor,
    build_transform,
    dynamic_preprocess_internvl,
)
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_mtp.config.settings import tiles_by_area
from vllm_ascend_mtp.vision.tiling import choose_grid


class AreaImageProcessor(InternVLChatImageProcessor):
    def grid(self, width: int, height: int) -> tuple[int, int]:
        fewest, most = self.resolve_min_max_num(use_thumbnail=False)
        return choose_grid(
            width,
            height,
            most,
            min_tiles=fewest,
            thumbnail=self.use_thumbnail,
            tile_size=self.image_size,
        )

    def count_tiles(self, width: int, height: int) -> int:
        columns, rows = self.grid(width, height)
        return columns * rows + (self.use_thumbnail and columns * rows > 1)

    @override
    def _images_to_pixel_values_lst(self, images: list[Image], **_: object) -> list[torch.Tensor]:
        """Ignores the call's tile limits, which equal those that this processor was built with."""
        return [self._pixel_values(image) for image in images]

    def _pixel_values(self, image: Image) -> torch.Tensor:
        tiles = dynamic_preprocess_internvl(
            image,
            target_ratios=[self.grid(*image.size)],
            image_size=self.image_size,
            use_thumbnail=self.use_thumbnail,
        )
        return torch.stack(list(map(build_transform(self.image_size), tiles)))


class ProcessingInfo(internvl.InternVLProcessingInfo):
    ctx_video_token = None  # Images only, so no memory is set aside for video.

    @override
    def get_image_processor(self, **kwargs: object) -> InternVLChatImageProcessor:
        stock = super().get_image_processor(**kwargs)
        return AreaImageProcessor(**vars(stock)) if tiles_by_area() else stock

    @override
    def get_num_image_tokens(
        self, *, image_width: int, image_height: int, processor: InternVLChatProcessor
    ) -> int:
        """vLLM also finds the largest image by this, for its budgets and its memory profile."""
        if isinstance(tiler := processor.image_processor, AreaImageProcessor):
            return tiler.count_tiles(image_width, image_height) * processor.image_seq_length
        return processor.get_num_image_tokens(image_width=image_width, image_height=image_height)


@MULTIMODAL_REGISTRY.register_processor(
    internvl.InternVLMultiModalProcessor,
    info=ProcessingInfo,
    dummy_inputs=internvl.InternVLDummyInputsBuilder,
)
class InternVLChatModel(internvl.InternVLChatModel):
    @override
    def embed_input_ids(
        self,
        input_ids: torch.Tensor,
        multimodal_embeddings: Sequence[torch.Tensor] | None = None,
        *,
        is_multimodal: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """vLLM's version indexes with a boolean mask on the host, which causes a host wait."""
        embeddings = super().embed_input_ids(input_ids, [], is_multimodal=is_multimodal)
        if is_multimodal is None or multimodal_embeddings is None or not len(multimodal_embeddings):
            return embeddings
        places = async_tensor_h2d(is_multimodal.nonzero().flatten(), device=input_ids.device)
        images = torch.cat([image.flatten(0, -2) for image in multimodal_embeddings])
        return embeddings.index_copy_(0, places, images.to(embeddings.dtype))
