"""What the tests of a running server's management share."""

from vllm_ascend_mtp.reference.language import prompt_ids

DRAFTS = 3
SMALL = "--max-model-len", 256, "--max-num-seqs", 3, "--max-num-batched-tokens", 256
ONE_GRAPH = "--compilation-config", '{"decode_cudagraph_capture_request_sizes": [3]}'
# The longest fills a block, which stays in the prefix cache.
JOBS = [(prompt_ids(length, seed=length), 50) for length in (5, 40, 150)]


def refused(reply, *words):
    assert reply.status_code == 400, reply.text
    for word in words:
        assert word in reply.text, reply.text


def call(server, method, *args, **kwargs):
    return server.post("/collective_rpc", method=method, args=args, kwargs=kwargs)


def reload(server, folder):
    return call(server, "reload_weights", weights_path=str(folder))


def checksums(server):
    reply = server.post("/weight_checker", action="checksum")
    assert reply.ok, reply.text
    return reply.json()["checksums"]
