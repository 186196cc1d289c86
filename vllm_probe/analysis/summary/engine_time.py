"""Where the engine's time went, in parts that add up, and its longest steps."""

from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.step_times import make_step_times
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.wording import (
    STEP_CAUSES,
    describe_batch,
    duration,
    milliseconds,
    percent,
    time_of_day,
)

_SHOWN = 5
_PARTS = {
    "decode_ms": "decoding",
    "prefill_ms": "prefill",
    "host_ms": "waits for a CPU",
    "stall_ms": "stalls",
}
_LONGEST = f"""
SELECT run, dp_rank, forward_step AS step, end_unix_us - end_us + start_us AS time_unix_us,
    interval_ms, requests, streams, decode_tokens, prefill_tokens, held_tokens, cause
FROM step_times ORDER BY interval_ms DESC, end_us, dp_rank LIMIT {_SHOWN}
"""


def section(recording: Recording) -> Section:
    make_step_times(recording)
    sums = ", ".join(f"sum({name}) AS {name}" for name in _PARTS)
    parts = recording.database.row(f"SELECT sum(interval_ms) AS total_ms, {sums} FROM step_times")
    if not parts["total_ms"]:
        return Section({"engine_time": None, "longest_steps": []})
    longest = recording.database.rows(_LONGEST)
    shares = [
        f"{name} {parts[key] / parts['total_ms']:.1%}"
        for key, name in _PARTS.items()
        if parts[key] >= 0.0005 * parts["total_ms"]
    ]
    line = f"All steps took {duration(parts['total_ms'])}. Estimated parts: {', '.join(shares)}."
    data = {"engine_time": parts, "longest_steps": longest}
    return Section(data, table=_table(longest, parts["total_ms"]), lines=[line])


def _table(steps: list[Row], total_ms: float) -> Table:
    return Table(
        "Longest steps",
        ("began (UTC)", "ms", "of all", "batch", "mostly"),
        [
            (
                time_of_day(step["time_unix_us"]),
                milliseconds(step["interval_ms"]),
                percent(step["interval_ms"] / total_ms),
                describe_batch(step),
                STEP_CAUSES[step["cause"]],
            )
            for step in steps
        ],
    )
