"""Requests that all start together on a decode server."""

from concurrent.futures import ThreadPoolExecutor

from tests.transfer.pair import check_no_block_is_held, eventually

HANDED_BACK = "is handed back"
CROWD = 6


def crowd(front, send, jobs, arrivals=CROWD, preempts=True):
    """The replies, and how many requests were handed back. All arrive on D before any decodes."""
    before = front.decode.log.count(HANDED_BACK), front.metric("num_preemptions_total")
    front.prefill.rpc("stall_writes")
    with ThreadPoolExecutor(len(jobs)) as pool:
        replies = pool.map(send, jobs)
        try:
            eventually(lambda: front.metric("num_requests_waiting") == arrivals)
        finally:
            front.prefill.rpc("resume_writes")
        replies = list(replies)
    check_no_block_is_held(front.prefill, front.decode)
    assert (front.metric("num_preemptions_total") > before[1]) == preempts
    assert all(reply.ok for reply in replies), [reply.text for reply in replies]
    return replies, front.decode.log.count(HANDED_BACK) - before[0]
