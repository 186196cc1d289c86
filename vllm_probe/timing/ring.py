"""A fixed row of integers for each forward, in memory that other processes can read.

The serving thread fills the row at `HEAD` and moves `HEAD` on. The exporter reads the rows from
`TAIL` up to it, and moves `TAIL` on. So a row is both the queue between them and the marker of a
forward in flight, which stays true while this process keeps the GIL, and after it has died.
"""

import struct
from time import perf_counter_ns
from typing import Any, Literal, NamedTuple

ROWS = 1024

UNTIMED, PLAIN, DETAIL = range(3)


class Batch(NamedTuple):
    phase: str
    requests: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    context_len: int = 0
    # The scheduler's number for it. This and the next are -1 where they are not known.
    engine_step: int = -1
    decode_context: int = -1
    prefill_attention: int = 0
    # The bits of formats/options.py.
    options: int = 0


class Row(NamedTuple):
    """Times in `_ns` are CLOCK_MONOTONIC, which a host's processes share. 0 is "not reached"."""

    step: int
    time_unix_ns: int
    entered_ns: int
    # UNTIMED, PLAIN or DETAIL.
    timing: int
    # An index into PHASES.
    phase: int
    requests: int
    prefill_tokens: int
    decode_tokens: int
    context_len: int
    engine_step: int
    decode_context: int
    prefill_attention: int
    options: int
    # An index into GRAPH_MODES.
    graph: int
    padded_tokens: int
    # The largest batch among the data-parallel engines that step together.
    largest_tokens: int
    # The six edges. Each has an event on the device as well.
    execute_start_ns: int
    execute_end_ns: int
    model_start_ns: int
    model_end_ns: int
    sample_start_ns: int
    sample_end_ns: int

    @property
    def left_ns(self) -> int:
        return self.sample_end_ns or self.execute_end_ns


# The header's cells. RUNNING is the step plus 1 while the host is inside it, and otherwise 0.
# BUSY is 1 from a forward's start until the exporter goes back to sleep.
HEAD, TAIL, RUNNING, BUSY = range(4)
HEADER_CELLS = 4
ROW_CELLS = len(Row._fields)
GRAPH_CELL = Row._fields.index("graph")
FIRST_EDGE_CELL = Row._fields.index("execute_start_ns")
EDGES = ROW_CELLS - FIRST_EDGE_CELL
RING_BYTES = 8 * (HEADER_CELLS + ROWS * ROW_CELLS)

# Writes a row's cells up to the batch, and zeroes the rest.
NEW_ROW = struct.Struct(f"{GRAPH_CELL}q{8 * (ROW_CELLS - GRAPH_CELL)}x")
WHOLE_ROW = struct.Struct(f"{ROW_CELLS}q")


def first_cell(position: int) -> int:
    return HEADER_CELLS + position % ROWS * ROW_CELLS


class Unfinished(NamedTuple):
    """A forward that has begun, and has not been seen to end."""

    position: int
    row: Row
    waiting_on: Literal["host", "device"]

    @property
    def age_s(self) -> float:
        return (perf_counter_ns() - self.row.entered_ns) / 1e9


class Ring:
    """A view of the rows, in the process that writes them or in another."""

    def __init__(self, memory: Any) -> None:
        self.cells = memoryview(memory)[:RING_BYTES].cast("q")

    @property
    def busy(self) -> bool:
        return bool(self.cells[BUSY])

    def row(self, position: int) -> Row:
        return Row._make(WHOLE_ROW.unpack_from(self.cells, 8 * first_cell(position)))

    def rows(self, positions: range) -> list[tuple[Any, ...]]:
        """As plain tuples, which are quicker to make."""
        first, count = first_cell(positions.start), len(positions)
        before_end = min(count, ROWS - positions.start % ROWS)
        spans = (first, before_end), (HEADER_CELLS, count - before_end)
        cells = b"".join(self.cells[at : at + rows * ROW_CELLS] for at, rows in spans)
        return list(WHOLE_ROW.iter_unpack(cells))

    def unfinished(self) -> list[Unfinished]:
        """The oldest forward that the host has left and the exporter has not read, if any, and
        then the one that the host is in, if any."""
        for _ in range(100):
            head, tail, running = header = self.cells[:BUSY].tolist()
            found = [Unfinished(tail, self.row(tail), "device")] if tail < head else []
            if running:
                found.append(Unfinished(head, self.row(head), "host"))
            # With the header unchanged, neither row was being replaced while it was read.
            if self.cells[:BUSY].tolist() == header:
                return found
        return []

    def has_finished(self, forward: Unfinished) -> bool:
        """False for one that is still going, and for one that ended in an exception."""
        return self.cells[HEAD if forward.waiting_on == "host" else TAIL] > forward.position

    def step_at(self, moment_ns: int) -> int | None:
        """The step that the host was in at a recent moment, if any."""
        head = self.cells[HEAD]
        for position in range(head, max(-1, head - ROWS), -1):
            row = self.row(position)
            if position == head and self.cells[RUNNING] and row.entered_ns <= moment_ns:
                return row.step
            if row.entered_ns <= moment_ns <= row.left_ns:
                return row.step
        return None
