"""Requests' parts in vLLM's traces, with OpenTelemetry's own SDK."""

import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tests.rig import ProbedWorker
from tests.unit.analysis.engine_model import Simulation
from tests.unit.analysis.workload import RUN
from vllm_probe.agent import posted_parts, spans
from vllm_probe.agent.features import Feature
from vllm_probe.agent.jobs import Threads
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.segment import Segment
from vllm_probe.causes import CAUSES
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.totals import Usage
from vllm_probe.ledger import parts
from vllm_probe.ledger.finished import Finished
from vllm_probe.timing.clocks import HostClock

WHOLE = "vllm_probe.request"
ARRIVAL_S = 1_790_000_000.123456


class Traced:
    """A provider, and vLLM's way of making a request's span."""

    def __init__(self):
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.exporter = InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def end_request(self, arrival_s, name="llm_request", **headers):
        context = TraceContextTextMapPropagator().extract(headers)
        tracer = self.provider.get_tracer("vllm")
        span = tracer.start_span(name, context, start_time=int(arrival_s * 1e9))
        span.end()
        return span.get_span_context()

    def ours(self, name="vllm_probe."):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(name)]


class Launch(Traced):
    """An API server's spans and two engines' posts, on a clock that the test moves."""

    def __init__(self):
        super().__init__()
        self.now_s, self.wakes, self.counters = 1.0, [], Counters()
        engines = [SimpleNamespace(segment=Segment.private()) for _ in range(2)]
        self.posters = [posted_parts.PartsPoster(e.segment.parts, self.counters) for e in engines]
        self.spans = spans.RequestSpans(
            self.provider,
            lambda: engines,
            self.counters,
            Feature("traces", lambda _, error: pytest.fail(repr(error))),
            Threads(),
            lambda: self.wakes.append(self.now_s),
            lambda: self.now_s,
        )
        self.provider.add_span_processor(self.spans)

    def finish(self, arrival_s, us=1000, dp_rank=0, **verdict):
        at_us = round(arrival_s * 1e6)
        row = RequestRow(RUN, dp_rank, "", at_us, at_us, 0, 2 * us, 1, 1, "length")
        parts_us = {("prefill", parts.PREFILL): us, ("decode", parts.DECODE): us}
        self.posters[dp_rank].expect([(row, arrival_s)])
        self.posters[dp_rank].post([Finished(row, 1, Usage(1), parts_us=parts_us, **verdict)])

    def after(self, seconds):
        self.spans.run()
        self.now_s += seconds
        next_s = self.spans.run()
        self.spans._writer.call(self.spans._feature, bool, 30)
        return next_s

    @property
    def dropped(self):
        return sum(sample["value"] for sample in self.counters.samples())


@pytest.fixture
def launch(monkeypatch):
    monkeypatch.setattr(spans, "_PAUSE_S", 0)
    return Launch()


@pytest.fixture
def traced(monkeypatch):
    traced = Traced()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: traced.provider)
    return traced


@pytest.fixture
def worker(tmp_path):
    with ProbedWorker(HostClock(), tmp_path, SLO="ttft:300") as worker:
        yield worker


def serve_and_stop(worker, traced):
    """An overloaded engine. Returns each request's row by the id of vLLM's span for it."""
    simulation = Simulation(RUN, 0, random.Random(0), requests=20, max_num_seqs=2)
    simulation.serve()
    engine, rows = worker.agent.start_engine(simulation.facts(), str), {}
    for row in map(simulation.request_row, simulation.all_requests):
        engine.keep_arrival(row, row.time_unix_us / 1e6, 0)
        rows[traced.end_request(row.time_unix_us / 1e6).span_id] = row
    for step in simulation.rows:
        engine.keep_step(step, 0)
    with worker.agent.orderly_stop({}):
        return rows


def test_the_parts_lie_end_to_end_and_add_up_to_the_request(worker, traced):
    worker.agent.start_tracing()
    rows = serve_and_stop(worker, traced)
    wholes = sorted(traced.ours(WHOLE), key=lambda span: span.start_time)
    assert [span.parent.span_id for span in wholes] == list(rows)
    for whole, row in zip(wholes, rows.values(), strict=True):
        at_ns = 1000 * row.time_unix_us
        for part in (span for span in traced.ours() if span.parent == whole.context):
            name = part.name.replace(".", ".parts_ms.")
            assert (part.start_time, part.end_time - at_ns) == (
                at_ns,
                pytest.approx(1e6 * whole.attributes[name]),
            )
            at_ns = part.end_time
        assert at_ns == whole.end_time
        assert (at_ns - whole.start_time) / 1000 == pytest.approx(row.end_us, abs=4)
    first, last = wholes[0].attributes, wholes[-1].attributes
    assert (first["vllm_probe.main_cause"], first["vllm_probe.slo.met"]) == ("decode", True)
    assert not {"vllm_probe.cause", "vllm_probe.slo.missed_by"} & set(first)
    assert (last["vllm_probe.main_cause"], last["vllm_probe.slo.met"]) == ("queued", False)
    assert last["vllm_probe.cause"] == last["vllm_probe.slo.missed_by"] == "queueing"


@pytest.mark.parametrize("broken", ["posted_parts.main_cause", "spans._attributes"])
def test_a_fault_turns_off_only_the_traces(worker, traced, monkeypatch, broken):
    monkeypatch.setattr(f"vllm_probe.agent.{broken}", None)
    worker.agent.start_tracing()
    rows = serve_and_stop(worker, traced)
    assert worker.features_off() == ["traces"]
    assert len(traced.exporter.get_finished_spans()) == len(rows)


def test_without_a_provider_none_is_set_and_the_engine_posts_nothing(worker):
    worker.agent.start_tracing()
    serve_and_stop(worker, Traced())
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    assert worker.agent.peers.own.segment.parts.after(0) == (0, [])
    assert worker.features_off() == []


def test_the_adapters_do_not_import_opentelemetry():
    code = "import sys, vllm_probe.adapters.frontend; sys.exit('opentelemetry' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_spans_join_the_clients_trace_off_the_calling_thread(launch, monkeypatch):
    headers = {"traceparent": f"00-{'a1' * 16}-{'d4' * 8}-01", "tracestate": "vendor=1"}
    parent, threads = launch.end_request(ARRIVAL_S, **headers), set()
    monkeypatch.setattr(launch.provider.id_generator, "generate_span_id", lambda: note(threads))
    launch.finish(ARRIVAL_S, dp_rank=1)
    assert launch.after(1) is None
    (whole,) = launch.ours(WHOLE)
    assert (whole.parent, whole.context.trace_id) == (parent, int("a1" * 16, 16))
    assert whole.context.trace_state["vendor"] == "1"
    assert whole.attributes["vllm_probe.dp_rank"] == 1
    assert "vllm_probe.slo.met" not in whole.attributes
    assert threads == {"vllm-probe-spans"}


def note(threads):
    threads.add(threading.current_thread().name)
    return random.getrandbits(63) + 1


def test_unsampled_and_other_spans_wake_nothing(launch):
    launch.end_request(ARRIVAL_S, traceparent=f"00-{'a1' * 16}-{'d4' * 8}-00")
    launch.end_request(ARRIVAL_S, name="Overall Loading")
    launch.finish(ARRIVAL_S)
    assert (launch.after(1), launch.wakes, launch.ours()) == (None, [], [])


def test_the_last_sample_to_end_gets_the_parts(launch):
    launch.end_request(ARRIVAL_S)
    launch.after(2)
    last = launch.end_request(ARRIVAL_S)
    launch.finish(ARRIVAL_S)
    launch.after(2)
    assert [span.parent for span in launch.ours(WHOLE)] == [last]


def test_a_span_whose_parts_never_come_is_forgotten(launch):
    launch.end_request(ARRIVAL_S)
    assert launch.after(30) == 1
    assert launch.after(61) is None
    assert launch.dropped == 0


@pytest.mark.parametrize(("requests", "with_parts"), [(300, 106), (600, 0)])
def test_a_burst_leaves_room_for_vllms_spans_and_keeps_the_slowest(launch, requests, with_parts):
    for number in range(requests):
        launch.end_request(ARRIVAL_S + number)
        launch.finish(ARRIVAL_S + number, us=1000 * (1 + number))
    launch.after(1)
    kept = min(requests, 512)
    assert (len(launch.ours()), launch.dropped) == (512, requests - kept)
    for name, count in ((WHOLE, kept), ("vllm_probe.prefill", with_parts)):
        numbers = {round(span.start_time / 1e9 - ARRIVAL_S) for span in launch.ours(name)}
        assert numbers == set(range(requests - count, requests))


def test_spans_that_find_no_room_are_counted(launch, monkeypatch):
    monkeypatch.setattr(spans, "_MAX_WAITING", 10)
    for batch in range(2):
        for number in range(13):
            launch.end_request(ARRIVAL_S + 100 * batch + number)
        launch.after(1)
    assert launch.dropped == 26 - 10


def test_overwritten_parts_are_counted_only_while_a_span_waits(launch):
    for batch, dropped in enumerate((0, 2000 - 1792)):
        for number in range(2000):
            launch.finish(ARRIVAL_S + number)
        launch.end_request(ARRIVAL_S - 1 - batch)
        launch.after(1)
        assert launch.dropped == dropped


def test_every_causes_name_fits(launch):
    longest = max(CAUSES, key=len)
    launch.end_request(ARRIVAL_S)
    launch.finish(ARRIVAL_S, met=False, missed_by=longest)
    launch.after(1)
    assert launch.ours(WHOLE)[0].attributes["vllm_probe.slo.missed_by"] == longest
