"""The background side of automatic records: read the forwards that the device has finished."""

from collections.abc import Callable
from typing import Any

from vllm_probe.timing.clocks import CudaClock
from vllm_probe.timing.steps import Forward, Steps
from vllm_probe.timing.tally import Record, build_record, tally, timeline
from vllm_probe.timing.tape import Value


class Reader:
    """Never waits for the device. The caller keeps it away from graph captures."""

    def __init__(
        self,
        steps: Steps,
        tp_rank: int,
        identity: dict[str, Value],
        lose: Callable[[Exception | None], None],
    ) -> None:
        self.steps = steps
        self.tp_rank = tp_rank
        self.identity = identity
        self.lose = lose
        self._previous_step = -2
        self._previous_end_ns = 0
        self._previous_event: Any = None

    def read(self) -> tuple[Forward, Record] | None:
        """The oldest unread forward, or None if there is none or the device is still on it."""
        unread, clock = self.steps.unread, self.steps.clock
        while unread:
            forward = unread[0]
            error = forward.error
            try:
                if not error and not forward.dropped and forward.marks:
                    if isinstance(clock, CudaClock):
                        clock.select_device()
                    events = forward.marks[2::3]
                    if not clock.finished(events):
                        return None
                    record = self._record(forward, events)
                    return unread.popleft(), record
            except Exception as failure:
                error = failure
            unread.popleft()
            self.lose(error)
        return None

    def _record(self, forward: Forward, events: list[Any]) -> Record:
        clock = forward.clock
        metadata: dict[str, Value] = {
            **(forward.extra or {}),
            **self.identity,
            **forward.batch._asdict(),
            "step": forward.step,
            "time_unix_us": forward.time_unix_us,
            "clock": clock.name,
            "detail": forward.detail,
            "gc_us": forward.gc_ns // 1000,
        }
        if forward.graph is not None:
            metadata["graph"] = forward.graph
        if forward.padded_tokens is not None:
            metadata["padded_tokens"] = forward.padded_tokens
        # After a failed or dropped step, a gap would count that step's work as idleness.
        follows = forward.step == self._previous_step + 1
        if follows and clock.finished([self._previous_event]):
            _, gap_ms = clock.offsets_ms(
                [self._previous_event, events[0]], [self._previous_end_ns, forward.marks[1]]
            )
            metadata["device_gap_us"] = max(0, round(gap_ms * 1000))
        record = build_record(
            forward,
            tally(timeline(forward)),
            tp_rank=self.tp_rank,
            metadata=metadata,
            end_ns=forward.end_ns,
            previous_end_ns=self._previous_end_ns if follows else None,
        )
        # The last event stays out of the pool until the next gap has been read from it.
        self._previous_event, events[-1] = events[-1], self._previous_event
        clock.recycle(events if events[-1] is not None else events[:-1])
        self._previous_step, self._previous_end_ns = forward.step, forward.end_ns
        return record
