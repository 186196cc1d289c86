"""A real engine whose KV cache is short, and which is then paused with requests running."""

import time

import pytest

from tests.rig import read_series
from tests.serving.engine_checks import SAVED_S, assert_records_join_steps, total
from tests.serving.server import Server, probe_json, until
from vllm_probe.formats import layout

pytestmark = pytest.mark.extended
PAUSE_S = 3


@pytest.mark.parametrize("version", ["0.32", "0.19.1"])
def test_a_refusal_and_a_pause_are_saved_as_what_they_are(version, tmp_path):
    flags = ("--block-size", 32, "--num-gpu-blocks-override", 20)
    with Server(version, tmp_path, "dense", *flags, VLLM_SERVER_DEV_MODE=1) as server:
        # Two of these do not fit together.
        server.ready().complete_all([[token] * 400 for token in (5, 6, 7)], [20] * 3)
        request = server.start_request(tokens=400)
        until(lambda: server.metric("vllm:num_requests_running"), 30, "running request")
        server.request("/pause?mode=keep&clear_cache=true", {"any": "body"})
        time.sleep(PAUSE_S)
        assert server.metric("vllm_probe_no_step_seconds") == 0
        server.request("/resume", {"any": "body"})
        assert request.result()["usage"]["completion_tokens"] == 400
        time.sleep(SAVED_S)
        assert server.metric("vllm_probe_errors_total") == 0
    rows = read_series(server.folder, layout.SCHEDULER)
    assert {row.get("limit") for row in rows} == {None, "kv_cache", "paused"}
    assert total(rows, "preemptions") == 0
    paused = [row for row in rows if row.get("limit") == "paused"]
    assert total(paused, "interval_us") >= PAUSE_S * 1e6
    after = [row for row in rows if row["step"] > paused[-1]["step"]]
    assert max(max(row["interval_us"], row["token_gap_us"]) for row in after) < PAUSE_S * 1e6
    assert after[0]["prefill_tokens"] > 1
    for row in read_series(server.folder, layout.REQUESTS):
        assert 0 < row["sent_us"] <= row["queued_us"]
    assert_records_join_steps(server.folder)
    assert probe_json("why", server.folder, "--request", request.result()["id"])["requests"]
