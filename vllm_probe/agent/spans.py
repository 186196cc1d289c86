"""Adds each request's parts to the trace that vLLM makes of it. Import it only if vLLM traces.

The spans are made in the API server, where every release has a provider. In an engine's process
they would take the GIL from the steps, and draw their ids from a `random` that vLLM has seeded.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.trace import NonRecordingSpan, SpanContext, set_span_in_context

from vllm_probe.agent.features import Feature
from vllm_probe.agent.jobs import Threads
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.peers import Member
from vllm_probe.agent.posted_parts import DROPPED, Parts
from vllm_probe.agent.segment import Segment
from vllm_probe.agent.writer import Writer

_VLLM_SPAN = "llm_request"
_BATCH_EVERY_S = 1.0
# A quarter of the SDK's queue. When that is full, it drops vLLM's spans too.
_SPANS_IN_A_BATCH = 512
_MAX_WAITING = 16_384
# Parts come about 3 s after their request's end. For a pooling request's later inputs, and from an
# engine on another host, they never do.
_USUAL_WAIT_S, _LONGEST_WAIT_S = 5, 60
# After each request, so that the event loop does not wait for the GIL.
_PAUSE_S = 0.0005


def vllms_provider() -> TracerProvider | None:
    provider = trace.get_tracer_provider()
    return provider if isinstance(provider, TracerProvider) else None


class RequestSpans(SpanProcessor):
    """`on_end` is for the event loop, and only appends. `run` and `export` are for the agent's."""

    def __init__(
        self,
        provider: TracerProvider,
        members: Callable[[], list[Member]],
        counters: Counters,
        feature: Feature,
        threads: Threads,
        wake: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._tracer = provider.get_tracer("vllm_probe")
        self._members = members
        self._counters = counters
        self._feature = feature
        self._wake = wake
        self._clock = clock
        # The provider's processors may log, or wait for the network.
        self._writer = Writer("spans", feature, threads)
        self._ended: deque[tuple[int, SpanContext]] = deque()
        self._dropped = 0
        # By its start: a span of vLLM's, and since when it has waited for its parts.
        self._waiting: OrderedDict[int, tuple[SpanContext, float]] = OrderedDict()
        self._read: dict[Segment, int] = {}
        self._next_batch_s: float | None = None
        self._is_shut_down = False

    def on_end(self, span: ReadableSpan) -> None:
        with self._feature:
            if span.name != _VLLM_SPAN or not self._feature.on:
                return
            if not (span.start_time and span.context and span.context.trace_flags.sampled):
                return
            if len(self._ended) < _MAX_WAITING:
                self._ended.append((span.start_time, span.context))
            else:
                self._dropped += 1
            if self._next_batch_s is None:
                self._wake()

    def shutdown(self) -> None:
        self._is_shut_down = True

    def run(self) -> float | None:
        """A task of the agent's. While no span waits, it asks for no wake-up."""
        now_s = self._clock()
        if self._next_batch_s is not None and now_s >= self._next_batch_s:
            self.export()
            self._next_batch_s = None
        if self._next_batch_s is None and (self._ended or self._waiting):
            self._next_batch_s = now_s + _BATCH_EVERY_S
        return self._next_batch_s and self._next_batch_s - now_s

    def export(self) -> None:
        found = self._match()
        # Where there is not room for all, the slowest come first.
        found.sort(key=lambda each: -each[1].total_us)
        kept = found[:_SPANS_IN_A_BATCH]
        if kept and not self._writer.put(self._feature, partial(self._make_all, kept)):
            kept = []
        dropped = self._dropped
        self._dropped -= dropped
        self._counters.drop(DROPPED, dropped + len(found) - len(kept))

    def wait_until_made(self) -> None:
        """For under a second. vLLM's provider sends what it holds when the process exits."""
        if self._writer.busy:
            self._writer.call(self._feature, bool)

    def _match(self) -> list[tuple[SpanContext, Parts]]:
        waiting, now_s, entries = self._waiting, self._clock(), []
        for segment in (member.segment for member in self._members()):
            read = self._read.get(segment, 0)
            self._read[segment], posted = segment.parts.after(read)
            entries += posted
            # What was overwritten while no span waited was for none of them.
            if waiting:
                self._counters.drop(DROPPED, self._read[segment] - read - len(posted))
        for _ in range(len(self._ended)):
            start_ns, context = self._ended.popleft()
            # Of a request's samples, the last to end stands for it.
            waiting.pop(start_ns, None)
            waiting[start_ns] = context, now_s
        found = [
            (parent[0], Parts.of_entry(entry))
            for entry in entries
            if (parent := waiting.pop(entry[0], None))
        ]
        while waiting:
            waited_s = now_s - next(iter(waiting.values()))[1]
            if waited_s < _LONGEST_WAIT_S and len(waiting) <= _MAX_WAITING:
                break
            waiting.popitem(last=False)
            self._counters.drop(DROPPED, waited_s < _USUAL_WAIT_S)
        return found

    def _make_all(self, found: list[tuple[SpanContext, Parts]]) -> None:
        """Each request gets its own span. The room that is left goes to spans for their parts."""
        room = _SPANS_IN_A_BATCH - len(found)
        for parent, parts in found:
            if self._is_shut_down:
                return
            room -= sum(map(bool, parts.sums_us.values()))
            self._make(parent, parts, with_children=room >= 0)
            time.sleep(_PAUSE_S)

    def _make(self, parent: SpanContext, parts: Parts, with_children: bool) -> None:
        at_ns = 1000 * parts.time_unix_us
        whole = self._tracer.start_span(
            "vllm_probe.request",
            set_span_in_context(NonRecordingSpan(parent)),
            attributes=_attributes(parts),
            start_time=at_ns,
        )
        inside = set_span_in_context(whole)
        for name, us in parts.sums_us.items():
            if us and with_children:
                child = self._tracer.start_span(f"vllm_probe.{name}", inside, start_time=at_ns)
                child.end(at_ns + 1000 * us)
            at_ns += 1000 * us
        whole.end(at_ns)


def _attributes(parts: Parts) -> dict[str, str | float | bool]:
    known: dict[str, str | float | None] = {
        "main_cause": parts.main_cause,
        "cause": parts.cause or None,
        "dp_rank": parts.dp_rank,
        "slo.met": parts.met,
        "slo.missed_by": parts.missed_by or None,
    }
    sums_ms = {f"parts_ms.{name}": us / 1000 for name, us in parts.sums_us.items()}
    return {
        f"vllm_probe.{name}": value
        for name, value in (*known.items(), *sums_ms.items())
        if value is not None
    }
