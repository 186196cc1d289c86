"""Turns finished rows and tapes into records."""

from bisect import bisect_left, bisect_right
from math import floor
from typing import Any

import msgspec

from vllm_probe.agent.launch import Identity
from vllm_probe.agent.step_extras import StepExtras
from vllm_probe.formats.names import EXECUTE, GRAPH_MODES, MODEL, PHASES, SAMPLE
from vllm_probe.formats.record import SCHEMA, Metadata, Record, Region
from vllm_probe.stalls.garbage import GcLog, Pass
from vllm_probe.timing.clocks import CudaClock
from vllm_probe.timing.ring import DETAIL, FIRST_EDGE_CELL, HEAD, ROWS, TAIL, Row
from vllm_probe.timing.steps import ForwardTape, Steps
from vllm_probe.timing.tally import counter_rows, tally, timeline
from vllm_probe.timing.tape import CLOSE, OPEN, Edge, Tape

# A record, and its automatic metadata.
Finished = tuple[Metadata, Record]

_ROW_EDGES = [Edge(kind, name) for name in (EXECUTE, MODEL, SAMPLE) for kind in (OPEN, CLOSE)]
_UNKNOWN, _ALL_REDUCE_CHECK = PHASES.index("unknown"), PHASES.index("all_reduce_check")


def tape_record(
    tape: Tape, marks: list[Any], tp_rank: int, metadata: Any, end_ns: int, previous_end_ns: int
) -> Record:
    """The record of marks whose events have finished. Each sink sets `forward_index` for itself.

    `previous_end_ns` is 0 if the forward before has no record.
    """
    regions = {
        name: Region(count, total_ns / 1e6, self_ns / 1e6, host_ns / 1e6, timed_count)
        for name, (count, total_ns, self_ns, host_ns, timed_count) in tally(
            timeline(tape.clock, marks)
        ).items()
    }
    to_flush_ms = gap_ms = None
    if MODEL in regions:
        first = next(i for i in range(0, len(marks), 3) if getattr(marks[i], "name", "") == MODEL)
        model_ns = marks[first + 1]
        to_flush_ms = (end_ns - model_ns) / 1e6
        gap_ms = (model_ns - previous_end_ns) / 1e6 if 0 < previous_end_ns <= model_ns else None
    return Record(
        SCHEMA,
        1,
        tp_rank,
        0,
        metadata,
        regions,
        sum([region.count for region in regions.values()]),
        regions[MODEL].count if MODEL in regions else 0,
        counter_rows(tape.counts),
        to_flush_ms,
        gap_ms,
    )


class RowReader:
    """Reads the forwards that the device has finished, oldest first, and never waits for it.

    In `sync` mode the step's own regions are on the tape too, so `row_regions` is False.
    """

    def __init__(self, steps: Steps, identity: Identity, gc: GcLog, *, row_regions: bool) -> None:
        # Forwards that gave no record, since the caller last set this to 0.
        self.lost = 0
        self._steps = steps
        self._identity = identity
        self._gc = gc
        self._row_regions = row_regions
        self._extras = StepExtras()
        self._previous_step = -2
        self._previous_end_ns = 0
        self._previous_event: Any = None

    def read(self, finished: list[Finished], limit: int) -> bool:
        """Append up to `limit` forwards to `finished`, and return whether more may be ready.

        If the device raises, the forward that was being read stays the oldest in the ring.
        """
        steps = self._steps
        # A capture waits for this lock, so it is held only for a few rows.
        with steps.gate.lock:
            if steps.gate.graph is not None:
                return False
            cells = steps.ring.cells
            positions = range(cells[TAIL], min(cells[HEAD], cells[TAIL] + limit))
            if not positions:
                return False
            steps.clock.select_device()
            return self._read(positions, finished)

    def skip_all(self) -> None:
        """Give up the unread forwards without touching the device."""
        cells = self._steps.ring.cells
        for position in range(cells[TAIL], cells[HEAD]):
            self._steps.tapes.pop(position, None)
            self.lost += self._steps.ring.row(position).phase != _ALL_REDUCE_CHECK
            cells[TAIL] = position + 1

    def _read(self, positions: range, finished: list[Finished]) -> bool:
        """This runs for every forward, so it is one loop over local names."""
        steps, process = self._steps, self._identity.process
        cells, tapes, clock = steps.ring.cells, steps.tapes, steps.clock
        run, host, pid = self._identity.run, process.host, process.pid
        tp_rank, pp_rank, dp_rank = process.tp_rank or 0, process.pp_rank or 0, process.dp_rank or 0
        on_device = isinstance(clock, CudaClock)
        passes = self._gc.newest_first(steps.ring.row(positions[0]).entered_ns)
        rows = steps.ring.rows(positions)
        for position, row in zip(positions, rows, strict=True):
            (
                step, unix_ns, entered_ns, timing, phase,
                requests, prefill_tokens, decode_tokens, context_len, engine_step,
                decode_context, prefill_attention, options, graph, padded_tokens, largest_tokens,
                start, executed, model_start, model_end, sample_start, sampled,
            ) = row  # fmt: skip
            tape = tapes.get(position)
            if tape is not None and tape.error:
                raise tape.error
            # With no batch to go by, a step that called no model may have had no tokens.
            if phase == _ALL_REDUCE_CHECK or (phase == _UNKNOWN and timing and not model_end):
                pass
            elif not (timing and start and executed) or (tape is not None and tape.dropped):
                self.lost += 1
            else:
                events = steps.events[position % ROWS]
                last_event, end_ns = (events[5], sampled) if sampled else (events[1], executed)
                # An unfinished event on another stream raises when read, and is tried again.
                if not last_event.query():
                    return False
                if phase == _UNKNOWN:
                    requests = prefill_tokens = decode_tokens = context_len = None
                facts = Metadata(
                    run, host, pid, pp_rank, dp_rank, step, unix_ns // 1000, PHASES[phase],
                    clock.name, timing == DETAIL, entered_ns // 1000, 0,
                    requests, prefill_tokens, decode_tokens, context_len,
                    GRAPH_MODES[graph], padded_tokens or None,
                )  # fmt: skip
                if engine_step >= 0:
                    facts.engine_step = engine_step
                if decode_context >= 0:
                    facts.decode_context = decode_context
                    facts.prefill_attention = prefill_attention if prefill_tokens else None
                while passes and passes[-1].end_ns <= start:
                    passes.pop()
                if passes and passes[-1].start_ns < end_ns:
                    facts.gc_us = _gc_us(passes, Row._make(row))
                # After a failed or dropped step, a gap would count that step's work as idleness.
                before_ns = self._previous_end_ns if step == self._previous_step + 1 else 0
                if before_ns:
                    previous = self._previous_event
                    ms = (
                        previous.elapsed_time(events[0]) if on_device else (start - before_ns) / 1e6
                    )
                    facts.device_gap_us = round(ms * 1000) if ms > 0 else 0
                if on_device and model_start:
                    ms = events[0].elapsed_time(events[2])
                    facts.prepare_us = round(ms * 1000) if ms > 0 else 0
                if sampled:
                    ms = (
                        events[1].elapsed_time(events[4])
                        if on_device
                        else (sample_start - executed) / 1e6
                    )
                    facts.sample_gap_us = round(ms * 1000) if ms > 0 else 0
                if tape is None and model_start and model_end and sample_start and sampled:
                    record = _plain_record(
                        tp_rank, facts, row, events if on_device else None, before_ns
                    )
                else:
                    record = self._general_record(
                        tp_rank, facts, tape, Row._make(row), events, before_ns
                    )
                has_drafts = decode_tokens and decode_tokens > requests
                if options or has_drafts or largest_tokens or timing == DETAIL:
                    self._extras.describe(facts, record, options, largest_tokens)
                finished.append((facts, record))
                self._previous_step, self._previous_end_ns = step, end_ns
                self._previous_event = last_event
            if tape is not None:
                del tapes[position]
            cells[TAIL] = position + 1
        return True

    def _general_record(
        self,
        tp_rank: int,
        facts: Metadata,
        tape: ForwardTape | None,
        row: Row,
        events: Any,
        before_ns: int,
    ) -> Record:
        tape = tape or ForwardTape(self._steps)
        marks = tape.marks
        for key, value in ((tape.work and tape.work()) or {}).items():
            setattr(facts, key, value)
        if self._row_regions:
            marks = _with_row_edges(marks, row[FIRST_EDGE_CELL:], events)
        metadata = tape.extra | msgspec.to_builtins(facts) if tape.extra else facts
        record = tape_record(tape, marks, tp_rank, metadata, row.left_ns, before_ns)
        tape.clock.recycle(tape.marks[2::3])
        return record


def _plain_record(tp_rank: int, metadata: Any, row: Any, events: Any, before_ns: int) -> Record:
    """What `tape_record` would make of the usual six edges alone, at a fifth of the cost.

    `events` is None where the host's times are the device's.
    """
    start, executed, model_start, model_end, sample_start, sampled = row[FIRST_EDGE_CELL:]
    execute_host_ms = execute_ms = (executed - start) / 1e6
    model_host_ms = model_ms = (model_end - model_start) / 1e6
    sample_host_ms = sample_ms = (sampled - sample_start) / 1e6
    if events:
        # To the nanosecond. `round(ms, 6)` would take four times as long.
        execute_ms = floor(events[0].elapsed_time(events[1]) * 1e6 + 0.5) / 1e6
        model_ms = floor(events[2].elapsed_time(events[3]) * 1e6 + 0.5) / 1e6
        sample_ms = floor(events[4].elapsed_time(events[5]) * 1e6 + 0.5) / 1e6
    # The model may be on a stream of its own.
    if model_ms > execute_ms:
        model_ms = execute_ms
    outside_model_ms = floor((execute_ms - model_ms) * 1e6 + 0.5) / 1e6
    regions = {
        MODEL: Region(1, model_ms, model_ms, model_host_ms),
        EXECUTE: Region(1, execute_ms, outside_model_ms, execute_host_ms),
        SAMPLE: Region(1, sample_ms, sample_ms, sample_host_ms),
    }
    to_flush_ms = (sampled - model_start) / 1e6
    gap_ms = (model_start - before_ns) / 1e6 if before_ns else None
    return Record(SCHEMA, 1, tp_rank, 0, metadata, regions, 3, 1, [], to_flush_ms, gap_ms)


def _with_row_edges(marks: list[Any], host_ns: Any, events: Any) -> list[Any]:
    """Put a row's edges among its tape's marks, by the host's time."""
    merged: list[Any] = []
    times_ns, taken = marks[1::3], 0
    # In the order in which they happen: the model runs inside `step.execute`.
    for index in (0, 2, 3, 1, 4, 5):
        if host_ns[index]:
            edge = _ROW_EDGES[index]
            bisect = bisect_left if edge.kind == OPEN else bisect_right
            until = bisect(times_ns, host_ns[index], taken)
            merged += marks[3 * taken : 3 * until]
            merged += edge, host_ns[index], events[index]
            taken = until
    return merged + marks[3 * taken :]


def _gc_us(passes: list[Pass], row: Row) -> int:
    """Collection time inside the two halves. `passes` ends with the oldest."""
    total_ns = 0
    for each in reversed(passes):
        if each.start_ns >= row.left_ns:
            break
        total_ns += each.overlap_ns(row.execute_start_ns, row.execute_end_ns)
        total_ns += each.overlap_ns(row.sample_start_ns, row.sample_end_ns)
    return total_ns // 1000
