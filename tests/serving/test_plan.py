"""Advice and predictions on real servers with a known step cost, with a client as witness."""

import math

import pytest

from scripts.paced import four, paced_server, send, traffic, witnessed
from tests.serving.engine_checks import problems
from tests.serving.server import probe_json

pytestmark = pytest.mark.extended
FLAGS = ("--max-model-len", 3072, "--max-num-batched-tokens", 2048, "--block-size", 32)
FLAGS += ("--max-num-seqs", 64, "--num-gpu-blocks-override", 2048)
CASES = {
    "queueing": ("--max-num-seqs", 4),
    "prefill_interference": (),
    "preemption": ("--num-gpu-blocks-override", 128),
}


def served(folder, *flags, **variables):
    """Its folder, the options that select the load's period, and the client's figures."""
    with paced_server(folder, *FLAGS, *flags, **variables) as server:
        server.ready().complete([100] * 40)
        replies, period = send(server, traffic(60, per_s=4, output=40))
        server.stop()
    return server.folder, period, witnessed(replies)


@pytest.mark.parametrize(
    ("kind", "variables"),
    [
        # Async scheduling is vLLM's default on a GPU.
        ("queueing", {"GPU_PACE_ASYNC": 1}),
        ("prefill_interference", {}),
        ("preemption", {}),
    ],
)
def test_following_the_advice_gives_what_it_predicted(kind, variables, tmp_path):
    before, period, _ = served(tmp_path / "before", *CASES[kind], **variables)
    first = probe_json("summary", before, *period)["findings"][0]
    (change,) = first["changes"]
    assert first["kind"] == kind
    flags = *CASES[kind], change["flag"], change["value"]
    after, later, real = served(tmp_path / "after", *flags, **variables)
    low, high = (four(change["predicted"][end]) for end in ("low", "high"))
    # The client's own times have some ms of HTTP in them.
    assert all(a <= ms <= b + 10 for a, ms, b in zip(low, real, high, strict=True)), (
        low,
        real,
        high,
    )
    for each in (c for f in probe_json("summary", after, *later)["findings"] for c in f["changes"]):
        if each["flag"] == change["flag"]:
            assert (each["value"] > each["now"]) == (change["value"] > change["now"])
    periods = "--base-since", period[1], "--since", later[1]
    checked = probe_json("compare", before, after, *periods)["prediction"]
    assert checked["predicted"] == change["predicted"]
    assert four(checked["happened"]) == pytest.approx(real, rel=0.1, abs=10)


def test_twice_the_work_that_a_server_can_do_is_an_overload(tmp_path):
    with paced_server(tmp_path, *FLAGS, "--max-num-seqs", 8) as server:
        server.ready().complete([100] * 40)
        replies, period = send(server, traffic(130, 16, prompt=900, output=24, spread=0))
        summary = probe_json("summary", server.folder, *period)
        capacity = probe_json("plan", server.folder, *period)["capacity"]
    assert problems(summary)[0] == "overloaded"
    assert not any(finding["changes"] for finding in summary["findings"])
    ends_s = [reply.sent_unix_s + reply.total_ms / 1000 for reply in replies]
    finished_per_s = (len(replies) - 8) / (max(ends_s) - min(ends_s))
    assert capacity["sustainable_per_s"] == pytest.approx(finished_per_s, rel=0.2)
    assert capacity["replicas"] == math.ceil(
        capacity["arrivals_per_s"] / capacity["sustainable_per_s"]
    )
    assert capacity["replicas"] >= 3
