"""What a family keeps in the caches, whichever of its branches are running."""

from vllm.utils.math_utils import cdiv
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
    for manager in managers if not cache.enable_caching else ():
        # Only a caching manager lets a request adopt blocks. It must still hash none, although a
        # connector gives requests hashes, since this block pool would never clear them.
        manager.enable_caching = True
        manager.cache_blocks = lambda *_, **__: None
    return True


class Trunk:
    """References to the root's leading cache blocks, and to its encoded images."""

    def __init__(
        self, name: str, root: Request, cache: KVCacheManager, images: EncoderCacheManager
    ) -> None:
        # The encoder cache reads only these two attributes, so a trunk can pose as a request.
        self.request_id, self.mm_features = name, root.mm_features
        self.length = 0
        self._cache = cache
        self._images = images
        self._managers = cache.coordinator.single_type_managers
        self._blocks: list[list[KVCacheBlock]] = [[] for _ in self._managers]
        self._has_states = any(isinstance(each, MambaManager) for each in self._managers)
        self._spare_states: list[int] = []
        """The ascending lengths at which it holds a recurrent state that no fork needs yet."""

    def grow(self, branch: Request, length: int) -> None:
        """`branch` has computed the root's first `length` tokens. The last block may be partial."""
        if length <= self.length:
            return
        pool, tables = self._cache.block_pool, self._cache.get_blocks(branch.request_id).blocks
        for manager, held, table in zip(self._managers, self._blocks, tables, strict=True):
            if self.length % manager.block_size:  # The branch may have filled a copy of this one.
                pool.free_blocks([held.pop()])
            unaligned = ()
            if isinstance(manager, MambaManager):
                unaligned = manager._mid_block_states.get(branch.request_id, ())
            new = [
                pool.null_block if index in unaligned else table[index]
                for index in range(len(held), cdiv(length, manager.block_size))
            ]
            pool.touch(new)
            held += new
        step = self._cache.coordinator.scheduler_block_size
        if self._has_states:
            self._spare_states += range(self.length + step, length + 1, step)
        self.length = length

    def keep_state_for(self, most: int) -> None:
        """Keeps the recurrent state for a child that will resume from at most `most` tokens."""
        if self._spare_states and (length := self._resumable(most)) in self._spare_states:
            self._spare_states.remove(length)

    def drop_unused_states(self) -> None:
        """A state takes a block in each recurrent group, and a new fork needs only the newest."""
        if len(self._spare_states) < 2:
            return
        pool, newest = self._cache.block_pool, self._resumable(self.length)
        unused = [length for length in self._spare_states if length != newest]
        self._spare_states = [newest] * (newest in self._spare_states)
        for manager, held in zip(self._managers, self._blocks, strict=True):
            if isinstance(manager, MambaManager):
                for index in (length // manager.block_size - 1 for length in unused):
                    pool.free_blocks([held[index]])
                    held[index] = pool.null_block

    def prefix(self, most: int) -> tuple[KVCacheBlocks, int]:
        """The blocks to resume from, and how many tokens they hold."""
        length, groups = self._resumable(most), zip(self._managers, self._blocks, strict=True)
        blocks = tuple(held[: cdiv(length, manager.block_size)] for manager, held in groups)
        return KVCacheBlocks(blocks), length

    def _resumable(self, most: int) -> int:
        """The longest prefix that it holds. With recurrent layers it must end in a state."""
        longest, step = min(most, self.length), self._cache.coordinator.scheduler_block_size
        if not self._has_states:
            return longest
        groups = list(zip(self._managers, self._blocks, strict=True))
        for length in range(longest, 0, -step):
            if not any(held[length // manager.block_size - 1].is_null for manager, held in groups):
                return length
        return 0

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
        self._spare_states.clear()
        self._images.free(self)
