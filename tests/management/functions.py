"""Sends functions of its own to a worker in another process, and prints the answers."""

import json
import sys

from vllm import LLM


def main(model):
    llm = LLM(model, max_model_len=256, enforce_eager=True, distributed_executor_backend="mp")
    offset = 40

    def local(worker, more, times=1):
        return (worker.rank + offset + more) * times

    by_lambda = llm.collective_rpc(lambda worker: worker.rank + offset)
    print("answers", json.dumps([by_lambda, llm.collective_rpc(local, None, (2,), {"times": 3})]))


if __name__ == "__main__":
    main(*sys.argv[1:])
