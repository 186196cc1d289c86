"""The serving thread's part of a forward: fill its row in the ring, and record its events."""

import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns, time_ns
from typing import Any

from vllm_probe.formats.names import GRAPH_MODES, MODEL, PHASES
from vllm_probe.timing.capture import CaptureGate
from vllm_probe.timing.clocks import NO_EVENT, Clock
from vllm_probe.timing.layers import LayerWrappers
from vllm_probe.timing.ring import (
    DETAIL,
    EDGES,
    FIRST_EDGE_CELL,
    GRAPH_CELL,
    HEAD,
    NEW_ROW,
    PLAIN,
    ROWS,
    RUNNING,
    TAIL,
    UNTIMED,
    Batch,
    Ring,
    first_cell,
)
from vllm_probe.timing.tape import Tape, Value, current, make_timer

DETAILED_AT_FIRST = 16
# Each region's opening edge in a row. Its closing edge is the next.
EXECUTE_EDGE, MODEL_EDGE, SAMPLE_EDGE = 0, 2, 4
# One row is being filled, and the last one read keeps its event for the next gap.
MAX_UNREAD = ROWS - 2

Call = Callable[..., Any]
# Copies the present batch's lengths, and returns what estimates its work from them later.
ReadWork = Callable[[], Callable[[], dict[str, int] | None] | None]
_PHASE_NUMBERS = {phase: number for number, phase in enumerate(PHASES)}
_GRAPH_NUMBERS = {mode: number for number, mode in enumerate(GRAPH_MODES)}
# These cells come just before a row's edges.
_GRAPH, _PADDED_TOKENS, _LARGEST_TOKENS = range(GRAPH_CELL - FIRST_EDGE_CELL, 0)
_NO_EVENTS = (NO_EVENT,) * EDGES
_MODEL_TIMER = make_timer(MODEL)


class ForwardTape(Tape):
    """What a forward has beyond its row: layers, hand-placed regions and counts.

    Most forwards have none, and pass the empty tape on to the next.
    """

    __slots__ = ("detail", "extra", "steps", "work")

    def __init__(self, steps: "Steps") -> None:
        super().__init__(steps.clock)
        self.steps = steps
        self.detail = False
        # The metadata that bi100_profile_flush added.
        self.extra: dict[str, Value] | None = None
        self.work: Callable[[], dict[str, int] | None] | None = None


class Steps:
    """Call `begin`, then `run` for each half of the step, then `finish`.

    `before_work` runs on the serving thread at the next half after `ask_before_work` is set.
    `layers_failed` gets the error if the layers' wrappers cannot be installed.
    """

    def __init__(
        self,
        ring: Ring,
        clock: Clock,
        gate: CaptureGate,
        *,
        detail_every: int,
        before_work: Callable[[], None],
        layers_failed: Callable[[Exception], None],
        read_work: ReadWork = lambda: None,
    ) -> None:
        self.ring = ring
        self.clock = clock
        self.gate = gate
        self.detail_every = detail_every
        self.ask_before_work = True
        # While False, rows only mark what is in flight, for the bundles and the hang watch.
        self.timing = True
        self.events = [tuple(clock.new_event() for _ in range(EDGES)) for _ in range(ROWS)]
        # The tapes that are not empty, by their row's position, until the exporter takes them.
        self.tapes: dict[int, ForwardTape] = {}
        # The ids of the objects through which the runner calls its model.
        self.model_callers: set[int] = set()
        self.next_step = 0
        # Whether data-parallel engines step together with this one.
        self.has_peers = False
        # Whether the present step computes some of a prompt, or takes in a request.
        self.has_prompt = False
        # When the latest forward began.
        self.entered_ns = 0
        self.serving_thread: int | None = None
        # Forwards that found the ring full.
        self.dropped = 0
        self.overhead_ns = 0
        # During a capture: gets a half's edge and call, and returns the call to run in its place.
        self.annotate: Callable[[int, Call], Call] | None = None
        # During such a half: runs before a call of the model that is not one graph's replay.
        self.before_layers: Callable[[], None] | None = None
        # Runs before a step's first call of the model is timed.
        self.before_model: Callable[[], None] | None = None
        self._before_work = before_work
        self._read_work = read_work
        self._layers_failed = layers_failed
        self._layers: Callable[[], LayerWrappers | None] = lambda: None
        self._cells = ring.cells
        self._seen = dict.fromkeys(PHASES, 0)
        self._tape = ForwardTape(self)
        self._timed = self._in_model = self._row_has_model = False
        self._slots = [(first_cell(slot), self.events[slot]) for slot in range(ROWS)]
        self._edges_cell = first_cell(0) + FIRST_EDGE_CELL
        self._row_events: tuple[Any, ...] = _NO_EVENTS

    def time_layers(self, layers: LayerWrappers) -> None:
        """Install these for each detail forward, for as long as the caller keeps them.

        The reference is weak, or it would keep a discarded model's weights on the device.
        """
        self._layers = weakref.ref(layers)

    def begin(self, batch: Batch, entered_ns: int) -> None:
        """Start a row. Raises struct.error, and uses no step, if a count is not an integer."""
        phase = batch.phase
        # Every rank sees the same phases in the same order, so all pick the same forwards.
        seen, every = self._seen[phase] + 1, self.detail_every
        timed = self.timing
        detail = timed and every > 0 and (seen <= DETAILED_AT_FIRST or seen % every == 0)
        head = self._cells[HEAD]
        cell, events = self._slots[head % ROWS]
        NEW_ROW.pack_into(
            self._cells,
            8 * cell,
            self.next_step,
            time_ns(),
            entered_ns,
            DETAIL if detail else PLAIN if timed else UNTIMED,
            _PHASE_NUMBERS[phase],
            *batch[1:],
        )
        self._seen[phase] = seen
        self.next_step += 1
        self._edges_cell = cell + FIRST_EDGE_CELL
        self._row_events = events if timed else _NO_EVENTS
        self._timed, self.entered_ns = timed, entered_ns
        self._row_has_model = False
        self._tape.detail = detail
        self.serving_thread = get_ident()

    def run(self, edge: int, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one half. Between the halves nothing is in flight, as the second may not come."""
        entered_ns = perf_counter_ns() if edge else self.entered_ns
        cells, tape = self._cells, self._tape
        layers = token = None
        try:
            cells[RUNNING] = self.next_step
            if self.ask_before_work:
                self.ask_before_work = False
                self._before_work()
            if self._timed:
                token = current.set(tape)
                if tape.detail:
                    layers = self._install_layers(edge == EXECUTE_EDGE)
                    tape.work = tape.work or self._read_work()
            if self.annotate:
                call = self.annotate(edge, call)
            called_ns = self._mark(edge)
            result = call(*args, **kwargs)
            returned_ns = self._mark(edge + 1)
        except BaseException:
            # The next forward takes this row, and must not take what is on this tape.
            self._tape = ForwardTape(self)
            raise
        finally:
            if layers:
                layers.remove()
            if token:
                current.reset(token)
            cells[RUNNING] = 0
        self.overhead_ns += called_ns - entered_ns + perf_counter_ns() - returned_ns
        return result

    def run_model(
        self,
        graph: str | None,
        padded_tokens: int | None,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run a call of the model. The row has room for the first; others go on the tape."""
        if self._in_model:
            return call(*args, **kwargs)
        if self.before_layers and graph != "full":
            self.before_layers()
        cells, cell = self._cells, self._edges_cell
        if self._row_has_model or cells[cell + EXECUTE_EDGE + 1]:
            with _MODEL_TIMER:
                return call(*args, **kwargs)
        if self.before_model:
            self.before_model()
        cells[cell + _GRAPH] = _GRAPH_NUMBERS.get(graph, 0)
        cells[cell + _PADDED_TOKENS] = padded_tokens or 0
        self._in_model = self._row_has_model = True
        try:
            self._mark(MODEL_EDGE)
            return call(*args, **kwargs)
        finally:
            self._in_model = False
            self._mark(MODEL_EDGE + 1)

    def note_largest_batch(self, tokens: int) -> None:
        self._cells[self._edges_cell + _LARGEST_TOKENS] = tokens

    def finish(self) -> None:
        """Hand the row to the exporter."""
        cells, tape = self._cells, self._tape
        head = cells[HEAD]
        has_room = head - cells[TAIL] < MAX_UNREAD
        if tape.marks or tape.counts or tape.extra or tape.error or tape.work:
            tape.close()
            self._tape = ForwardTape(self)
            if has_room:
                self.tapes[head] = tape
        if has_room:
            cells[HEAD] = head + 1
        else:
            self.dropped += 1

    def _mark(self, edge: int) -> int:
        """Record an edge's event and time. A device error is kept for the exporter to report."""
        # An event recorded during a graph capture could never be read.
        if self.gate.graph is not None:
            return perf_counter_ns()
        try:
            self._row_events[edge].record()
        except Exception as error:
            self._tape.error = error
        now_ns = self._cells[self._edges_cell + edge] = perf_counter_ns()
        return now_ns

    def _install_layers(self, layers_run: bool) -> LayerWrappers | None:
        layers = self._layers()
        if layers is None:
            return None
        try:
            layers.install(layers_run)
        except Exception as error:
            # Half of the layers would read as a model of half the size.
            layers.remove()
            self._layers = lambda: None
            self._layers_failed(error)
        return layers
