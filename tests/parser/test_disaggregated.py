"""Pages through a prefill server, which encodes the image, and a decode server, which forks."""

import pytest

from tests.parser.client import TILING, body, check_pages, medusa, page
from tests.transfer.pair import RECOMPUTE, Routed, Side, check_no_block_is_held, together
from vllm_ascend_mtp.reference.parser import tokens

pytestmark = pytest.mark.ranks


def test_the_decode_server_forks_and_no_block_stays_held(demo_parser, oracle):
    flags = "--trust-remote-code", "--no-enable-prefix-caching"
    servers = (
        Side(demo_parser, "producer", *flags, env=TILING),
        Side(demo_parser, "consumer", *flags, *medusa(3), env=TILING),
    )
    with together(*servers), Routed(*servers) as front:
        check_pages(front, oracle, [3, 12], seed=40)

        image = page(3, seed=42)
        merged, request = oracle.parse(image).merged, body(image)
        first_fork = merged.index(tokens.CHILD)
        begun = oracle.tokenizer.decode(merged[:first_fork])
        request["messages"].append({"role": "assistant", "content": begun})
        request |= {"continue_final_message": True, "add_generation_prompt": False}
        reply = front.post("/v1/chat/completions", **request)
        assert reply.json()["choices"][0]["token_ids"] == merged[first_fork:]

        check_no_block_is_held(*servers)
        assert RECOMPUTE not in front.decode.log
        assert front.decode.rpc("step_ledger")[0]["all_eager_steps"] == 0
