"""A real server sends its traces to a real OTLP receiver. Run it with -s for the figures."""

import contextlib
import json
import subprocess
import time
from pathlib import Path

import pytest

from scripts.demo_client import Request
from tests.serving import checks, engine_checks
from tests.serving.server import API_KEY, Server, free_port, until, vllm_environment, vllm_home

pytestmark = pytest.mark.extended
WHOLE = "vllm_probe.request"
SAMPLED, UNSAMPLED, AT_THE_STOP = "a1" * 16, "b2" * 16, "c3" * 16


class Received:
    def __init__(self, path):
        self.path = path

    def spans(self, **wanted):
        spans = map(json.loads, self.path.read_text().split("\n")[:-1])
        return [span for span in spans if wanted.items() <= span.items()]

    def of_request(self, request_id):
        """vLLM's spans for it, and the one of ours."""

        def find():
            theirs = [
                span
                for span in self.spans(name="llm_request")
                if request_id in span["attributes"]["gen_ai.request.id"]
            ]
            ours = [each for span in theirs for each in self.spans(parent=span["id"])]
            return ours and (theirs, *ours)

        return until(find, 30, "span of the probe's")


@contextlib.contextmanager
def receiver(version, protocol, path):
    port, script = free_port(), Path(__file__).with_name("otlp_receiver.py")
    command = [vllm_home(version) / "bin/python", "-P", script, protocol, str(port)]
    environment = vllm_environment(version)
    with path.open("wb") as out, subprocess.Popen(command, stdout=out, env=environment) as process:
        try:
            yield f"http://127.0.0.1:{port}" + "/v1/traces" * (protocol != "grpc"), Received(path)
        finally:
            process.kill()


def complete(server, trace, flags="01", **options):
    body = {"model": server.model, "prompt": "Once upon a time", "max_tokens": 3} | options
    traceparent = f"00-{trace}-{'d4' * 8}-{flags}"
    return json.loads(server.request("/v1/completions", body, traceparent=traceparent))["id"]


def assert_a_queue_is_named(server, received, tokens):
    """The server runs one request at a time, and the second comes while the first runs."""
    users = [[Request("A long answer", tokens)], [Request("A short one", 2, pause_s=0.2)]]
    for reply, main_cause in zip(server.client.run(users), ("decode", "queued"), strict=True):
        (theirs,), ours = received.of_request(reply.id)
        parts = received.spans(parent=ours["id"])
        parts_ms = {part["name"].removeprefix("vllm_probe."): part["ms"] for part in parts}
        total_ms, attributes = sum(parts_ms.values()), ours["attributes"]
        print(f"client {reply.total_ms:.1f} ms, vLLM {theirs['ms']:.1f}, parts {total_ms:.1f}")
        print(attributes)
        assert {each["trace"] for each in (ours, *parts)} == {theirs["trace"]}
        assert total_ms == pytest.approx(ours["ms"], abs=0.01)
        assert total_ms == pytest.approx(theirs["ms"], rel=0.02, abs=25)
        assert total_ms == pytest.approx(reply.total_ms, rel=0.02, abs=50)
        assert ours["start_ms"] == pytest.approx(theirs["start_ms"], abs=25)
        why = engine_checks.why(server.folder, reply.id)
        assert attributes["vllm_probe.main_cause"] == why["main_cause"]
        for name, ms in why["parts_ms"].items():
            assert parts_ms.get(name, 0) == pytest.approx(ms, abs=0.05 * total_ms), name
        # On a busy machine, waits for a CPU can be the main cause of the first.
        assert why["main_cause"] in (main_cause, "stalls")
    assert attributes["vllm_probe.main_cause"] == "queued"
    assert attributes["vllm_probe.cause"] == "queueing"


# So many tokens take a few seconds on a CPU.
@pytest.mark.parametrize(
    ("version", "protocol", "tokens"), [("0.32", "grpc", 300), ("0.35", "http/protobuf", 20)]
)
def test_a_trace_gains_the_requests_parts(version, protocol, tokens, tmp_path):
    with contextlib.ExitStack() as stack:
        url, received = stack.enter_context(receiver(version, protocol, tmp_path / "spans.jsonl"))
        flags = ("--otlp-traces-endpoint", url, "--max-num-seqs", 1)
        variables = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol}
        server = stack.enter_context(Server(version, tmp_path, "dense", *flags, **variables))
        server.ready().complete(tokens=4)

        complete(server, UNSAMPLED, flags="00")
        several = complete(server, SAMPLED, n=3, ignore_eos=True)
        server.client.stream(Request("This client hangs up", 400, leave_after=3))
        time.sleep(0.5)
        assert_a_queue_is_named(server, received, tokens)

        theirs, ours = received.of_request(several)
        last = max(theirs, key=lambda span: span["ms"])
        assert (len(theirs), ours["trace"], ours["parent"]) == (3, SAMPLED, last["id"])
        assert ours["ms"] == pytest.approx(last["ms"], abs=50)
        checks.assert_no_faults(server)
        paths = [*server.directory.rglob("*"), *checks.shared_memory(server)]
        checks.assert_in_no_file(paths, SAMPLED, "Once upon")

        complete(server, AT_THE_STOP)
        server.stop()
        assert received.spans(trace=AT_THE_STOP, name=WHOLE)
        assert not received.spans(trace=UNSAMPLED)
        assert len(received.spans(name=WHOLE)) == 5
        text = json.dumps([span for span in received.spans() if "vllm_probe" in span["name"]])
        assert not any(private in text for private in ("cmpl-", "Once upon", API_KEY))
