"""What a family keeps in the caches, whichever of its branches are running."""

from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.request import Request


def allow_sharing(cache: KVCacheManager) -> bool:
    """Whether the cache's blocks can be shared. Recurrent states need prefix caching for it."""
    managers = cache.coordinator.single_type_managers
    if not all(
        manager.prefix_caching
        if isinstance(manager, MambaManager)
        else type(manager) is FullAttentionManager
        for manager in managers
    ):
        return False
    for manager in managers:
        # Only a caching manager lets a request adopt blocks. With prefix caching off, requests have
        # no hashes, so it still caches nothing.
        manager.enable_caching = True
    return True


class Trunk:
    """References to the root's leading cache blocks, and to its encoded images."""

    def __init__(
        self, name: str, root: Request, cache: KVCacheManager, images: EncoderCacheManager
    ) -> None:
        # With these two the encoder cache takes a trunk for a request.
        self.request_id, self.mm_features = name, root.mm_features
        self.length = 0
        self._cache = cache
        self._images = images
        self._managers = cache.coordinator.single_type_managers
        self._blocks: list[list[KVCacheBlock]] = [[] for _ in self._managers]

    def grow(self, branch: Request, length: int) -> None:
        """`branch` has computed the root's first `length` tokens, which fill whole blocks."""
        if length <= self.length:
            return
        pool, tables = self._cache.block_pool, self._cache.get_blocks(branch.request_id).blocks
        for manager, held, table in zip(self._managers, self._blocks, tables, strict=True):
            unaligned = ()
            if isinstance(manager, MambaManager):
                unaligned = manager._mid_block_states.get(branch.request_id, ())
            new = [
                pool.null_block if index in unaligned else table[index]
                for index in range(len(held), length // manager.block_size)
            ]
            pool.touch(new)
            held += new
        self.length = length

    def prefix(self, most: int) -> tuple[KVCacheBlocks, int]:
        """The longest prefix to resume from. Not every block's end has a recurrent state."""
        step = self._cache.coordinator.scheduler_block_size
        groups = list(zip(self._managers, self._blocks, strict=True))
        for length in range(min(most, self.length), 0, -step):
            if not any(held[length // manager.block_size - 1].is_null for manager, held in groups):
                blocks = tuple(held[: length // manager.block_size] for manager, held in groups)
                return KVCacheBlocks(blocks), length
        return self._cache.empty_kv_cache_blocks, 0

    def hold_images(self, branch: Request) -> None:
        for index in self._images.get_cached_input_ids(branch):
            self._images.check_and_update_cache(self, index)

    @property
    def holds_anything(self) -> bool:
        return bool(self.length or self._images.get_cached_input_ids(self))

    def release(self) -> None:
        for held in self._blocks:
            self._cache.block_pool.free_blocks(reversed(held))
            held.clear()
        self.length = 0
        self._images.free(self)
