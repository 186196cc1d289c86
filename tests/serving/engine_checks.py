"""What the probe says of an engine's steps and requests, against the client's and vLLM's words."""

import time
from datetime import datetime, timezone
from functools import partial

import pytest

from scripts import demo_client
from tests.one_answer import Answer, assert_alerts_agree
from tests.rig import read_series
from tests.serving.server import probe_json, until
from vllm_probe.analysis.read.endpoint import Endpoint
from vllm_probe.analysis.top import Server, Snapshot
from vllm_probe.formats import layout

# Rows reach the files within this time of a server's going idle.
SAVED_S = 2
BATCH = ("requests", "prefill_tokens", "decode_tokens", "decode_context", "prefill_attention")


def total(rows, key):
    return sum(row.get(key, 0) for row in rows)


def moment(unix_s=None):
    return datetime.fromtimestamp(unix_s or time.time(), timezone.utc).isoformat()


class Case:
    """Some users' requests to a server that is otherwise idle, and the probe's summary of them."""

    def __init__(self, server, users, then=lambda: None):
        # Host samples span about a second, so this keeps the case before out of this one's.
        time.sleep(1)
        self.server, self.metrics_before, since = server, self.scrape(server), moment()
        self.replies = server.client.run(users)
        then()
        time.sleep(SAVED_S)
        self.folder, self.window = server.folder, ("--since", since, "--until", moment())
        self.summary = probe_json("summary", self.folder, *self.window)

    @staticmethod
    def scrape(server):
        """Once the ledger has counted every step that has been saved."""
        saved_s = total(read_series(server.folder, layout.SCHEDULER), "interval_us") / 1e6
        counted = partial(server.metric, "vllm_probe_step_seconds_total")
        until(lambda: counted() >= saved_s - 1e-4, 10, "count of every step")
        return Endpoint(server.url).fetch()

    def assert_top_and_the_alerts_agree(self, tmp_path):
        """With `summary`, on the first finding and its flag."""
        first = next((each for each in self.summary["findings"] if each["problem"]), {})
        answer = Answer(first.get("kind"), *[each["flag"] for each in first.get("changes", ())][:1])
        texts = self.metrics_before, self.scrape(self.server)
        top = Server("a", iter([Snapshot(texts[0], 0), Snapshot(texts[1], 20)]).__next__)
        (engine,) = [top.engines() for _ in texts][-1]
        assert Answer.of(engine.findings)[:2] == answer[:2], engine.findings
        assert_alerts_agree([(answer, *texts)], tmp_path)

    @property
    def latency(self):
        return demo_client.latency(self.replies)

    @property
    def longest_gap(self):
        return max(self.replies, key=lambda reply: max(reply.gaps_ms, default=0))

    @property
    def latest_first_token(self):
        return max(self.replies, key=lambda reply: reply.first_token_ms)

    def disagreements(self):
        """Percentiles that are off the client's by over 5%, and by over the API server's 10 ms."""
        return {
            (name, key): (figures[key], self.summary[name][key])
            for name, figures in self.latency.items()
            for key in ("p50_ms", "p99_ms")
            if self.summary[name][key] != pytest.approx(figures[key], rel=0.05, abs=10)
        }


def witnessed(run_case, attempts=3):
    """The case, once the probe's latency has been seen to be the client's.

    On a shared machine the client itself can be held up. A wrong figure is wrong every time.
    """
    found = []
    for attempt in range(attempts):
        case = run_case(attempt)
        if not case.disagreements():
            return case
        found.append(case.disagreements())
    pytest.fail(f"The client's figures and the probe's differ: {found}")


def problems(summary):
    return [finding["kind"] for finding in summary["findings"] if finding["problem"]]


def why(folder, request_id):
    (request,) = probe_json("why", folder, "--request", request_id)["requests"]
    parts_ms = request["parts_ms"]
    assert sum(parts_ms.values()) == pytest.approx(request["total_ms"], abs=0.1)
    assert min(parts_ms.values()) >= 0
    return request


def assert_why_names(folder, reply, cause):
    request = why(folder, reply.id)
    assert request["main_cause"] == cause, request
    assert request["total_ms"] == pytest.approx(reply.total_ms, rel=0.1, abs=100)
    assert why(folder, reply.x_request_id)["parts_ms"] == request["parts_ms"]


def assert_records_join_steps(folder):
    """Every step has a record on each of its ranks, and every record has its step."""
    rows = [row for row in read_series(folder, layout.SCHEDULER) if row["requests"]]
    steps = {(row["run"], row["dp_rank"], row["step"]): row for row in rows}
    assert len(steps) == len(rows) > 0
    joined = set()
    for record in read_series(folder, layout.RECORDS):
        facts = record["metadata"]
        key = facts["run"], facts["dp_rank"], facts["engine_step"]
        assert list(map(facts.get, BATCH)) == list(map(steps[key].get, BATCH)), key
        joined.add(key)
    assert joined == steps.keys()


def assert_requests_are_those_answered(folder, responses):
    """Each is found by its id, and the newest rows have the token counts that clients were told."""
    rows = sorted(read_series(folder, layout.REQUESTS), key=lambda row: row["monotonic_us"])
    saved = [(row["prompt_tokens"], row["output_tokens"]) for row in rows[-len(responses) :]]
    usage = [response["usage"] for response in responses]
    assert sorted(saved) == sorted((u["prompt_tokens"], u["completion_tokens"]) for u in usage)
    for response in (responses[0], responses[-1]):
        assert why(folder, response["id"])["total_ms"] > 0


def assert_aborted(server, reply):
    """Its row says so, and the engine that it left idle does not read as stuck."""

    def aborted():
        rows = read_series(server.folder, layout.REQUESTS)
        return [row for row in rows if row["finish"] == "abort"]

    (row,) = until(aborted, 10, "row of the aborted request")
    assert row["output_tokens"] >= 1 + len(reply.gaps_ms)
    assert why(server.folder, reply.id)["total_ms"] == pytest.approx(row["end_us"] / 1000, abs=1)
    time.sleep(SAVED_S)
    assert server.metric("vllm_probe_no_step_seconds") == server.metric("vllm_probe_requests") == 0
    assert "stuck" not in problems(probe_json("summary", server.folder))
    assert_records_join_steps(server.folder)


def assert_counts_are_vllms(server):
    """Over the whole launch, which must be idle and have had no aborted request.

    That vLLM's counts are right also shows that the probe has drained none of its statistics.
    """
    steps = read_series(server.folder, layout.SCHEDULER)
    requests = read_series(server.folder, layout.REQUESTS)
    output_tokens = total(requests, "output_tokens")
    ours = {
        "vllm:request_success_total": len(requests),
        "vllm:time_to_first_token_seconds_count": len(requests),
        "vllm:prompt_tokens_total": total(requests, "prompt_tokens"),
        "vllm:generation_tokens_total": output_tokens,
        "vllm:num_preemptions_total": total(steps, "preemptions"),
        "vllm:prefix_cache_hits_total": total(steps, "cached_tokens"),
        "vllm:spec_decode_num_draft_tokens_total": total(steps, "drafts"),
        "vllm:spec_decode_num_accepted_tokens_total": total(steps, "accepted_drafts"),
        "vllm_probe_first_token_seconds_count": len(requests) - total(requests, "is_sibling"),
        "vllm_probe_preemptions_total": total(requests, "preemptions"),
    }
    assert {name: server.metric(name) for name in ours} == ours
    assert total(requests, "preemptions") == total(steps, "preemptions")
