import gzip
import json
import random
from itertools import pairwise

import pytest

from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.engine_model import simulate
from tests.unit.analysis.workload import START_US, command, stall, write_jsonl
from vllm_probe.formats.request_index import RequestIndex
from vllm_probe.wording import iso_time

ONE_LONG_PROMPT = {"long_every": 60, "long_tokens": 8000, "token_ms": 0.2}
LONG_ANSWERS = {"kv_tokens": 256, "requests": 3, "per_second": 1000, "output_tokens": (150, 200)}


def why(*arguments):
    return json.loads(command("why", *arguments, "--json").stdout)


def refusal(*arguments):
    return command("why", *arguments, status=2).stderr


def longest_gap(request):
    return max(b - a for a, b in pairwise(request.chunks_us))


def prune(folder, series, keep):
    """Leave the later lines of a series, as the size cap does."""
    (path,) = folder.glob(f"{series}-*.jsonl")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[-int(keep * len(lines)) :]))


@pytest.mark.parametrize("overlap", [0, 0.9])
@pytest.mark.parametrize(
    ("knobs", "worst", "cause", "said"),
    [
        ({}, longest_gap, "decode", "steps, of about"),
        (planted.LONG_PROMPTS, longest_gap, "other_prefills", "a prefill of 6,0"),
        (ONE_LONG_PROMPT, longest_gap, "other_prefills", "a prefill of 8,0"),
        (planted.FEW_SEQS, lambda r: r.total_ms, "queued", "(--max-num-seqs)"),
        (LONG_ANSWERS, longest_gap, "preempted", "room in the KV cache"),
        ({"cpu_wait_share": 0.7}, longest_gap, "stalls", "a wait for a CPU"),
        (planted.STOPPED_WORKER, longest_gap, "stalls", "a suspended process"),
    ],
)
def test_the_worst_request_names_the_planted_cause(knobs, worst, cause, said, overlap, tmp_path):
    served = simulate(tmp_path, overlap=overlap, **knobs)
    request = max((r for r in served.requests if r.prompt_tokens < 100), key=worst)
    (found,) = why(served.folder, "--request", request.id)["requests"]
    assert (found["main_cause"], found["total_ms"]) == (cause, request.total_ms)
    assert said in command("why", served.folder, "--request", request.id).stdout
    assert (found["causes"][0]["advice"] is None) == (cause == "decode")


@pytest.mark.parametrize("seed", range(6))
def test_parts_add_up_whatever_the_traffic(seed, tmp_path):
    rng = random.Random(seed)
    served = simulate(
        tmp_path, seed=seed, dp=2, overlap=rng.choice((0, 0.9)), drafts=rng.choice((0, 3)),
        kv_tokens=rng.choice((700, 9000)), max_num_seqs=rng.choice((3, 64)), per_second=60,
        long_every=9, long_tokens=500, max_num_batched_tokens=256, pause=("gap", 1.0, 0.5),
    )  # fmt: skip
    at_us = 1_000_001
    found = why(served.folder, "--at", iso_time(START_US + at_us + 999))["requests"]
    in_flight = [r for r in served.requests if r.arrival_us <= at_us + 999 <= r.chunks_us[-1]]
    assert [r["total_ms"] for r in found] == sorted((r.total_ms for r in in_flight), reverse=True)
    for request in found:
        parts = request["parts_ms"]
        assert sum(parts.values()) == pytest.approx(request["total_ms"], abs=0.01)
        assert min(parts.values()) >= 0
        assert parts["other"] < 40


def test_a_requests_own_prefill_is_no_evidence_of_other_prefills(tmp_path):
    served = simulate(
        tmp_path, requests=2, per_second=2, long_every=1, long_tokens=8000,
        output_tokens=(900, 900), max_num_batched_tokens=16384, token_ms=0.2,
    )  # fmt: skip
    (found,) = why(served.folder, "--request", served.requests[0].id)["requests"]
    (others,) = [cause for cause in found["causes"] if cause["part"] == "other_prefills"]
    (step,) = others["evidence"]
    assert "1 decoding request and a prefill of 8,0" in step


def test_a_long_prompt_is_its_own_prefill(tmp_path):
    served = simulate(tmp_path, long_every=60, output_tokens=(2, 9), max_num_batched_tokens=2048)
    (found,) = why(served.folder, "--request", served.requests[30].id)["requests"]
    assert found["parts_ms"]["prefill"] == pytest.approx(6000 * 0.05 + 3 * 8, rel=0.1)


def test_either_id_is_found_in_an_earlier_launch_and_in_a_packed_file(tmp_path):
    served = simulate(tmp_path)
    simulate(tmp_path, run="20260102T040405Z-0123abcd", requests=5)
    (path,) = served.folder.glob("requests-*")
    index = RequestIndex.for_file_of(10**6)
    index.add(path.read_bytes())
    packed = index.put_into(gzip.compress(path.read_bytes() + b'{"id":"torn'))
    path.with_suffix(".000001.jsonl.gz").write_bytes(packed)
    path.unlink()
    for name in ("chatcmpl-request-0-40", "request-0-40", " request-0-40\r"):
        (found,) = why(tmp_path, "--request", name)["requests"]
        assert (found["run"], found["total_ms"]) == (
            served.folder.name,
            served.requests[40].total_ms,
        )


def test_a_time_of_day_shows_the_step_and_the_pauses_then(tmp_path):
    folder = simulate(tmp_path, **planted.GAP).folder
    hold = stall("event_loop", time_unix_us=START_US + 3_100_000, where="\x1b[2Jauth.py:7")
    write_jsonl(folder / "stalls-node-a-1.jsonl", [hold])
    text = command("why", tmp_path, "--at", "03:04:08").stdout
    assert "3.00 s of it was a pause between forwards" in text
    assert "event loop was held for 300 ms (\\x1b[2Jauth.py:7)" in text


def test_an_old_folder_shows_its_steps_and_says_what_it_lacks(tmp_path):
    folder = simulate(tmp_path, old=True, **planted.GAP).folder
    result = why(folder, "--at", "03:04:08")
    assert result["requests"] == []
    assert "a step of 3.01 s" in result["moment"]["steps"][0]
    assert "has no requests" in refusal(folder, "--request", "x")


def test_an_unknown_id_and_a_pruned_time_are_told_apart(tmp_path):
    served = simulate(tmp_path)
    unknown = refusal(served.folder, "--request", "never-sent")
    assert "No request has this id" in unknown
    assert "runs from 2026-01-02T03:04:05" in unknown
    assert "pruned" not in unknown
    assert "before the first step" in refusal(served.folder, "--at", "03:03:00")
    assert "idle, or not running" in refusal(served.folder, "--at", "03:09:00")

    for series in ("scheduler", "records"):
        prune(served.folder, series, 0.4)
    pruned = refusal(served.folder, "--at", "03:04:06")
    assert "That time has been pruned" in pruned
    assert "runs from 2026-01-02T03:04:07.870Z" in pruned
    assert "its steps have been pruned" in refusal(served.folder, "--request", "request-0-0")
    prune(served.folder, "requests", 0.4)
    assert "Older files have been pruned" in refusal(served.folder, "--request", "request-0-0")


def test_bad_usage_names_the_cause(tmp_path):
    folder = simulate(tmp_path, requests=2).folder
    assert "either --request ID or --at" in refusal(folder)
    assert "is not a time" in refusal(folder, "--at", "noon")
    assert "is not a folder" in refusal(folder / "launch.json", "--request", "x")
