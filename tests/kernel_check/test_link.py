"""The start-up check of the link between stages, with both ends in this process."""

from types import SimpleNamespace

import pytest
import torch

from vllm_ascend_mtp.kernel_check import link

CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(dtype=torch.bfloat16, get_hidden_size=lambda: 128)
)


def test_a_link_that_changes_a_value_stops_the_stage_behind_it(monkeypatch):
    def check(**stage):
        monkeypatch.setattr(link, "get_pp_group", lambda: SimpleNamespace(**stage))
        link.check_link(CONFIG, torch.device("cpu"))

    sent = []
    last = {"is_first_rank": False, "is_last_rank": True, "prev_rank": 0, "rank": 8}
    for _ in range(2):
        check(is_first_rank=True, is_last_rank=False, send=sent.append)
    sent[-1][-1] = 0
    check(**last, recv=lambda shape, dtype: sent.pop(0))
    with pytest.raises(
        ValueError, match="1 of 256 values were corrupted between rank 0 and rank 8"
    ):
        check(**last, recv=lambda shape, dtype: sent.pop(0))
