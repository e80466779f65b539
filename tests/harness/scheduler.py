"""A scheduler that lets a test say, in a request's id, how many of its drafts to verify."""

import re

from vllm.v1.core.sched.scheduler import Scheduler


class UnevenDraftsScheduler(Scheduler):
    def update_draft_token_ids(self, draft_token_ids):
        super().update_draft_token_ids(draft_token_ids)
        for request in self.running:
            if limit := re.search(r"verify-(\d+)", request.request_id):
                request.spec_token_ids = request.spec_token_ids[: int(limit[1])]
