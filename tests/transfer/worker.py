"""Extends the observed worker with windows on a hand-over, and a way to stall one."""

import os
import socket
import threading
import zlib

import psutil
import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from vllm_ascend_mtp.attention.builder import cache_shard


def transfer_worker():
    """With a pool, the hand-over's connector is the first of two."""
    connector = get_kv_transfer_group()
    return getattr(connector, "_connectors", [connector])[0].connector_worker


class HandOverWindows:
    def watch_new_requests(self):
        runner, add_requests = self.model_runner, self.model_runner.add_requests
        self._newest, self._batches = None, []

        def remember(scheduled):
            if new := scheduled.scheduled_new_reqs:
                self._batches.append((len(new), len(scheduled.num_scheduled_tokens)))
            add_requests(scheduled)
            if new:
                self._newest = runner.req_states.req_id_to_index[new[-1].req_id], new[-1].prompt_len

        runner.add_requests = remember

    def batches_with_new_requests(self):
        """Since the last call: how many requests were new in each such batch, and its size."""
        batches, self._batches = self._batches, []
        return batches

    def forget_newest_prompt(self):
        self._newest = None

    def newest_prompt(self):
        """A checksum of each entry of the latest prompt but its last, which D computes itself."""
        if self._newest is None:
            return {}
        (row, length), runner = self._newest, self.model_runner
        shard, size = cache_shard(self.vllm_config), self.cache_config.block_size
        table = runner.block_tables.block_tables[0].gpu[row].tolist()
        mla, parallel = self.model_config.use_mla, self.parallel_config
        heads = self.model_config.get_num_kv_heads(parallel)
        first_head = 0 if mla else self.rank % parallel.tensor_parallel_size * heads
        indices, checksums = shard.count(torch.arange(length)).tolist(), {}
        for name in runner.kv_cache_config.kv_cache_groups[0].kv_cache_specs:
            cache = self.compilation_config.static_forward_context[name].kv_cache
            cache = cache.cpu().view(torch.int16).unflatten(-1, (heads, -1)).numpy()
            for position in filter(shard.owns, range(length - 1)):
                block, slot = divmod(indices[position], size)
                for head in range(heads):
                    entry = cache[table[block], :, slot, head].tobytes()
                    checksums[f"{name} {first_head + head} {position}"] = zlib.crc32(entry)
        return checksums

    def stall_writes(self):
        """Each write moves its first span, says so in the log, and waits for `resume_writes`."""
        sender = transfer_worker()
        send, self._resumed = sender._send_blocks, threading.Event()

        def stalled(session, *columns):
            send(session, *(column[:1] for column in columns))
            print("A write has stalled.", flush=True)
            self._resumed.wait()
            return send(session, *columns)

        sender._send_blocks = stalled

    def resume_writes(self):
        del transfer_worker()._send_blocks
        self._resumed.set()

    def registered_regions(self):
        """Each as it is given to Mooncake, and the cache's memory in it."""
        rank = transfer_worker()
        caches = rank.seen_base_addresses, rank._kv_data_lens
        given = [(region.base_addr, region.length) for region in rank._memory_regions(*caches)]
        return list(zip(given, zip(*caches, strict=True), strict=True))

    def deadlines(self):
        held = transfer_worker().reqs_need_send
        return [each.expire_time for each in list(held.values())]

    def listeners(self):
        """By port, the one interface or else the address that each listening socket is on."""
        found = {}
        for each in psutil.Process().net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN:
                with socket.socket(fileno=os.dup(each.fd)) as listener:
                    device = listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
                found[each.laddr.port] = device.rstrip(b"\0").decode() or each.laddr.ip
        return found
