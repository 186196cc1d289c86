"""Where the engine's time went, in parts that add up, and its longest steps."""

from msgspec import Struct

from vllm_probe.analysis.read.raw_reader import EngineTime, raw_reader
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.wording import (
    describe_batch,
    describe_step_cause,
    duration,
    milliseconds,
    percent,
    time_of_day,
)

_LONGEST = """
SELECT * REPLACE (forward_step AS step), end_unix_us - end_us + start_us AS time_unix_us
FROM step_times ORDER BY interval_ms DESC, end_us, dp_rank LIMIT 5
"""


class LongStep(Struct):
    run: str
    dp_rank: int
    step: int | None
    time_unix_us: int
    interval_ms: float
    requests: int | None
    streams: int | None
    decode_tokens: int | None
    prefill_tokens: int | None
    held_tokens: int | None
    cause: str


class EngineTimeData(Struct):
    engine_time: EngineTime | None
    longest_steps: list[LongStep]


def section(recording: Recording) -> Section[EngineTimeData]:
    time = raw_reader(recording).engine_time
    if not time.total_ms:
        return Section(EngineTimeData(None, []))
    longest = recording.database.read(LongStep, _LONGEST)
    parts_ms = {
        "decoding": time.decode_ms,
        "prefill": time.prefill_ms,
        "waits for a CPU": time.host_ms,
        "stalls": time.stall_ms,
    }
    shares = [
        f"{k} {ms / time.total_ms:.1%}" for k, ms in parts_ms.items() if ms / time.total_ms >= 5e-4
    ]
    line = f"All steps took {duration(time.total_ms)}. Estimated parts: {', '.join(shares)}."
    table = Table(
        "Longest steps",
        ("began (UTC)", "ms", "of all", "batch", "mostly"),
        [
            (
                time_of_day(step.time_unix_us),
                milliseconds(step.interval_ms),
                percent(step.interval_ms / time.total_ms),
                describe_batch(step.decode_tokens, step.streams, step.requests, step.held_tokens),
                describe_step_cause(step.cause),
            )
            for step in longest
        ],
    )
    return Section(EngineTimeData(time, longest), table=table, lines=[line])
