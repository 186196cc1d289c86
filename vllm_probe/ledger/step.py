"""An engine's step, and the other things that the ledger is told of. All share one steady clock."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from vllm_probe.formats.host import HostSample
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import SchedulerStep
from vllm_probe.formats.stall import Stall
from vllm_probe.formats.totals import Wait
from vllm_probe.ledger import parts
from vllm_probe.ledger.cost import Work
from vllm_probe.ledger.finished import Finished

# A sample with less waiting than this changes no figure that is shown.
_MIN_WAIT_SHARE = 0.01
# Thread pools have used up a CPU limit if they took so many times the serving thread's time.
_POOLS_TIMES = 2
# Frames that are on the stack while code is being compiled, and not while compiled code runs.
_COMPILER = re.compile(
    r"triton/(?:backends/\w+/compiler|compiler/code_generator|runtime/build)|flashinfer/jit/"
    r"|torch/_dynamo/(?:convert_frame|symbolic_convert|output_graph)|torch/utils/cpp_extension"
    r"|torch/_inductor/(?:async_compile|codegen/|cpp_builder|graph|scheduler|select_algorithm)"
    r"|triton/compiler/compiler|autotuner\.py:\d+ in _bench$| in _?(?:do_|pre)?compile(?:_fx)?$"
)


class Step(msgspec.Struct, gc=False):
    """A scheduler's row, and its time divided into decoding, prefill, a wait for a CPU, stalls
    and what features added.

    One engine's steps do not overlap.
    """

    row: SchedulerStep
    start_us: int
    end_us: int
    # What it would have taken with its decoding requests alone.
    decode_us: float
    prefill_us: float = 0
    cpu_wait_us: float = 0
    cpu_part: str = parts.BUSY_HOST
    # By part, the rest of its time.
    stalls: dict[str, float] | None = None
    # The prefill that `prefill_us` is put down to. It may be the next step's.
    held_tokens: int = 0
    # Whether that prefill made the step slow for its decoding requests.
    interferes: bool = False
    # If so, the size below which a shorter prefill would hardly shorten a step.
    floor_tokens: float = 0
    # What its own batch took, since under async scheduling that can begin in the step before.
    # None where two batches' times cannot be told apart.
    own_us: float | None = None
    # What the requests that were first counted in this step had waited for before it.
    arrivals: list[tuple[str, Wait, "Step | None"]] | None = None
    # By part, the work that features added.
    added: dict[str, float] | None = None
    # By part, the shares of its prefill that a prefix cache could have saved.
    missed: dict[str, float] | None = None
    # If it had drafts: what its decoding would have taken with none.
    plain_us: float = 0
    # As in its record.
    peer_tokens: float = 0
    peer_wait_us: float = 0
    # The requests that ended with it, or before the next.
    finished: list[Finished] | None = None

    @property
    def work(self) -> Work:
        row = self.row
        context, attention = row.decode_context or 0, row.prefill_attention or 0
        return Work(row.decode_tokens, context, row.prefill_tokens, attention)

    @property
    def unix_us(self) -> int:
        """Its start, on the wall clock."""
        return self.row.time_unix_us + self.row.elapsed_us - self.row.interval_us

    @property
    def stalled_us(self) -> float:
        return sum(self.stalls.values()) if self.stalls else 0

    @property
    def added_us(self) -> float:
        return sum(self.added.values()) if self.added else 0

    @property
    def all_prefill_us(self) -> float:
        """With the parts of it that have a cause of their own."""
        if not self.added:
            return self.prefill_us
        return self.prefill_us + sum(
            us for part, us in self.added.items() if parts.is_prefill(part)
        )

    @property
    def lost(self) -> dict[str, float]:
        """By part, all but its decoding and its prefill."""
        waited = {self.cpu_part: self.cpu_wait_us} if self.cpu_wait_us else {}
        return (self.stalls or {}) | (self.added or {}) | waited

    @property
    def main_part(self) -> str:
        """The largest part other than decoding, if that is a quarter of the step."""
        others = {parts.PREFILL: self.prefill_us, **self.lost}
        largest = max(others, key=others.__getitem__)
        return largest if 4 * others[largest] > self.row.interval_us else parts.DECODE


class Arrival(NamedTuple):
    """A request's way to the scheduler."""

    taken_us: int
    began_us: int
    # When the API server sent it to the engine, if that is known.
    sent_us: int | None
    time_unix_us: int
    prompt_tokens: int
    api_us: Sequence[int] = ()

    @classmethod
    def of(cls, row: RequestRow) -> "Arrival":
        began_us = row.monotonic_us
        sent_us = None if row.sent_us is None else began_us + row.sent_us
        moments_us = began_us + row.queued_us, began_us, sent_us, row.time_unix_us
        return cls(*moments_us, row.prompt_tokens, row.api_us)


class Interruption(NamedTuple):
    """Some time within a period in which one of an engine's processes did no useful work."""

    end_us: int
    start_us: int
    lost_us: int
    part: str


def of_host_sample(sample: HostSample, start_us: int) -> list[Interruption]:
    found = {parts.SUSPENDED: sample.suspended_us}
    # The engine's own process spins while it waits for its workers, so its wait says little.
    if sample.role == "worker" and (wait_us := cpu_wait_us(sample)) > (
        _MIN_WAIT_SHARE * sample.period_us
    ):
        if not is_throttled(sample.throttled_us or 0, sample.cpu_wait_us or 0):
            found[parts.BUSY_HOST] = wait_us
        elif (sample.other_threads_us or 0) > _POOLS_TIMES * (sample.cpu_us or 0):
            found[parts.THREAD_POOLS] = wait_us
        else:
            found[parts.THROTTLED] = wait_us
    end_us = start_us + sample.period_us
    return [Interruption(end_us, start_us, us, part) for part, us in found.items() if us]


def cpu_wait_us(sample: HostSample) -> int:
    """Throttling is summed over all CPUs, and can have cost a thread only its time off its own."""
    if sample.cpu_wait_us is None:
        return 0
    off_cpu_us = sample.period_us - sample.suspended_us - (sample.cpu_us or 0)
    return max(sample.cpu_wait_us, min(sample.throttled_us or 0, off_cpu_us))


def is_throttled(throttled_us: float, wait_us: float) -> bool:
    """Whether the cgroup's limit, and not other work, caused most of the waits for a CPU."""
    return throttled_us > wait_us / 2


def of_stall(stall: Stall, start_us: int) -> list[Interruption]:
    if stall.kind == "gc" and stall.process.role in ("worker", "engine"):
        part = parts.GC_BETWEEN_FORWARDS if stall.step is None else parts.GC_IN_FORWARD
    elif stall.kind == "slow_forward" and compiler_frame(stall):
        part = parts.COMPILE
    else:
        return []
    length_us = round(1e6 * stall.seconds)
    return [Interruption(start_us + length_us, start_us, length_us, part)]


def compiler_frame(stall: Stall) -> str | None:
    return next((frame for frame in reversed(stall.stack) if _COMPILER.search(frame)), None)
