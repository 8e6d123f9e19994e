"""A server on two simulated cards, of which one goes wrong."""

import os

import openai
import pytest
from running import PARIS, Server


@pytest.mark.parametrize(("fault", "cause"), [("FAIL_LAUNCH", "rank 1"), ("HANG_LAUNCH", "did not finish a step")])
def test_a_failed_or_stalled_rank_ends_requests_and_shows_in_health(fault, cause):
    cards = {
        "LD_LIBRARY_PATH": os.environ["HALFBYTE_STAND_IN_DRIVER"],
        "HALFBYTE_SIM_DEVICES": "2",
        f"HALFBYTE_SIM_{fault}": "12",
        "HALFBYTE_TP_TIMEOUT": "8",
    }
    with Server("--tp=2", "--no-speculation", "--cache-max-entry-count=64", backend="cuda", **cards) as server:
        assert server.answer(max_tokens=4) in PARIS and server.call("/health").status == 200
        with pytest.raises(openai.APIStatusError, match=cause):
            server.answer(max_tokens=30, extra_body={"ignore_eos": True})
        health = server.call("/health")
        assert health.status == 503 and cause in health.text
