"""How much was read, and the period that it covers."""

from msgspec import Struct

from vllm_probe.analysis.read.history import Coarseness
from vllm_probe.analysis.read.losses import is_kept_sql
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.summary.section import Section
from vllm_probe.formats.rollup import DAY_S, HOUR_S
from vllm_probe.wording import iso_time


class Covered(Struct):
    start: str | None
    end: str | None
    seconds: float


class Scope(Struct, kw_only=True):
    records: int
    skipped: int = 0
    duplicates: int = 0
    timer_lines: int = 0
    runs: int
    period: Covered | None
    sampled: bool = False
    coverage: float | None = None
    tokens_per_second: float | None
    rollups: Coarseness | None = None
    lost: list[dict[str, object]]
    notes: list[str]


def measure_scope(recording: Recording) -> Scope:
    counts = recording.database.row("""
        SELECT count(*) FILTER (kind = 'record') AS records,
            count(*) FILTER (kind = 'timer') AS timer_lines,
            arg_min(time_unix_us, steady_us) AS first_us,
            arg_max(time_unix_us + length_us, steady_us + length_us) AS last_us,
            max(steady_us + length_us) - min(steady_us) AS period_us
        FROM (SELECT *, (1000 * step_ms(coalesce(forward_ms, 0), sample_gap_ms))::BIGINT
            AS length_us FROM timeline)""")
    is_kept = is_kept_sql("time_unix_us", recording.losses)
    work = recording.database.row(f"""
        SELECT count(DISTINCT run) AS runs, bool_or(batch_unread) AS incomplete,
            sum(tokens) FILTER (counted AND is_serving(phase) AND time_unix_us IS NOT NULL
                AND {is_kept}) AS tokens
        FROM steps""")
    period, rate = None, None
    if counts["first_us"] is not None:
        seconds = counts["period_us"] / 1e6
        period = Covered(iso_time(counts["first_us"]), iso_time(counts["last_us"]), seconds)
        kept_s = recording.kept_seconds(counts["last_us"], seconds)
        if kept_s and work["tokens"] and not recording.sampled and not work["incomplete"]:
            rate = round(work["tokens"] / kept_s, 6)
    return Scope(
        records=counts["records"],
        skipped=recording.skipped,
        duplicates=recording.duplicates,
        timer_lines=counts["timer_lines"],
        runs=work["runs"],
        period=period,
        sampled=recording.sampled,
        coverage=recording.coverage,
        tokens_per_second=rate,
        lost=[lost.as_json() for lost in recording.losses],
        notes=recording.notes,
    )


def describe(data: Scope) -> Section[Scope]:
    """Its first line says what was read."""
    if data.timer_lines:
        text = f"{data.timer_lines:,} timer lines, which have no phases, shapes or steps"
    else:
        text = f"{data.records:,} records"
    if data.runs > 1:
        text += f" from {data.runs} runs"
    if period := data.period:
        text += f", {period.start} to {period.end} ({_length(period.seconds)})."
    else:
        text += "; the period is unknown, as they have no time."
    if data.sampled and data.coverage is not None:
        text += (
            f" Sampled: the input has {100 * data.coverage:.3g}% of the steps, so counts are "
            "partial and rare events may be missing."
        )
    rate = data.tokens_per_second
    lines = [f"{rate:,.1f} tokens/s were computed, prompts included."] if rate else []
    return Section(data, lines=[text, *lines])


def _length(seconds: float) -> str:
    if seconds >= 2 * DAY_S:
        return f"{seconds / DAY_S:,.1f} days"
    return f"{seconds / HOUR_S:,.1f} hours" if seconds >= 2 * HOUR_S else f"{seconds:,.1f} s"
