"""The summary of some PATHs: from raw records where they can answer, and else from rollups."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_probe.analysis.history import trend
from vllm_probe.analysis.history.hits import fall_within
from vllm_probe.analysis.history.sections import from_rollups
from vllm_probe.analysis.read.database import Database
from vllm_probe.analysis.read.engine import make_host_samples
from vllm_probe.analysis.read.errors import InputError, NoRecordsError
from vllm_probe.analysis.read.history import History, Part, as_selection, extent
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.reader import flags_of
from vllm_probe.analysis.read.recording import Progress, Recording, load
from vllm_probe.analysis.read.rollup_reader import RollupReader
from vllm_probe.analysis.read.selection import Period, Selection, Window
from vllm_probe.analysis.read.spans import Span, Spans
from vllm_probe.analysis.simulate.advice import tested, worst_moment_us
from vllm_probe.analysis.simulate.targets import slo_of
from vllm_probe.analysis.summary import Summary, incidents, startup, summarize, targets
from vllm_probe.analysis.summary.section import Section
from vllm_probe.formats import layout
from vllm_probe.formats.rollup import MINUTE_S
from vllm_probe.formats.slo import Slo

# Rollups do not hold all that a summary shows. The rest is from about so many last records.
_RECENT_RECORDS = 20_000
_RATE_FROM_US = 10 * MINUTE_S * 10**6
_SEE = "`summary`, `report` and `compare` still answer for them, from rollups."


def load_part(
    database: Database,
    part: Part,
    progress: Progress | None = None,
    *,
    schema: str = "recording",
    verbatim: bool = False,
) -> Recording:
    """Its raw records, with a note if rollups count forwards that these lack."""
    pruned = part.reason == "pruned"
    try:
        recording = load(
            database,
            part.paths or part.inputs,
            part.selection,
            schema=schema,
            verbatim=verbatim,
            progress=progress,
        )
    except InputError as error:
        if pruned:
            raise InputError(f"The raw records of that period have been pruned. {_SEE}") from error
        raise
    recording.notes += [note for note in part.notes if note not in recording.notes]
    if pruned:
        recording.notes.append(f"Some raw records have been pruned, and are not in this. {_SEE}")
    return recording


def summarize_paths(
    database: Database,
    paths: Sequence[str],
    selection: Selection,
    progress: Progress | None = None,
    layers: int | None = None,
    slo: Slo | None = None,
) -> tuple[Summary, Recording]:
    """The summary, and the raw records that went into it."""
    history = History(paths)
    part = history.select(selection)
    slo = slo_of(part.inputs, slo)
    if part.reason:
        recording = _load_recent(database, part)
        summary = _summarize_rollups(part, recording)
        met = met_in_rollups(part, slo)
    else:
        try:
            recording = load_part(database, part, progress)
        except NoRecordsError as error:
            started = startup.section(part.inputs).findings
            sentences = (text for each in started for text in (each.text, each.advice) if text)
            raise NoRecordsError(" ".join([str(error), *sentences])) from None
        recording.slo = slo
        summary = _with_fall_in_hits(summarize(recording, layers), recording)
        met = targets.measure(part.inputs, part.period, slo, raw_reader(recording).totals)
    summary = replace(summary, trend=trend.section(history, part), targets=targets.section(met))
    if (met and met.are_met) or part.reason:
        return summary, recording
    around_us = worst_moment_us(raw_reader(recording).totals)
    found = tested(summary.delays.findings, part.inputs, part.period, slo, around_us)
    return replace(summary, delays=replace(summary.delays, findings=found)), recording


def met_in_rollups(part: Part, slo: Slo | None) -> targets.Met | None:
    """Rollups count by the targets that the server had. Others need the requests' own rows."""
    flags, held = flags_of(part.inputs), extent(part.rollups)
    totals = RollupReader(part.rollups, flags).totals if slo and slo == flags.targets else None
    began_us = max(held.first_us, part.period.first_us) if held else None
    return targets.measure(part.inputs, part.period, slo, totals, began_us)


def _with_fall_in_hits(summary: Summary, recording: Recording) -> Summary:
    state, found = summary.scheduler.data.scheduler, summary.delays.findings
    if not (state and state.cached_tokens) or any(each.kind == "prefix_cache" for each in found):
        return summary
    found = [*found, *fall_within(recording)]
    return replace(summary, delays=replace(summary.delays, findings=found))


def _summarize_rollups(part: Part, recording: Recording) -> Summary:
    """`recording` has the period's latest raw records, and is given the whole summary's notes."""
    recent = summarize(recording)
    notes = part.notes
    if period := recent.scope.data.period:
        notes.append(
            "The engine's time, each rank's lateness, the host's and the card's limits, padding "
            "and the estimate are from the latest raw records alone: "
            f"{period.start} to {period.end}."
        )
    else:
        notes.append(
            "No raw record is left of this period, so it cannot show the engine's time, each "
            "rank's lateness, the host's and the card's limits, or padding."
        )
        recent = replace(
            recent, limits=Section(recent.limits.data), ranks=Section(recent.ranks.data)
        )
    whole = replace(
        recording, inputs=part.inputs, window=Window(part.period), held=extent(part.rollups)
    )
    reader = RollupReader(part.rollups, flags_of(part.inputs), whole.stalls)
    summary = from_rollups(recent, part, reader, recording.visibility, notes)
    # Rollups also show the rows that they skip.
    whole.losses = part.losses
    recording.notes = summary.scope.data.notes
    recording.inputs.chosen, recording.inputs.notes = part.inputs.chosen, part.inputs.notes
    recording.selection = part.selection
    return replace(summary, incidents=incidents.section(whole))


def _load_recent(database: Database, part: Part) -> Recording:
    last_us = min(part.period.last_us, (extent(part.rollups) or part.period).last_us)
    latest = Period(last_us - _RATE_FROM_US, last_us)
    forwards = sum(launch.saved_forwards(latest) for launch in part.launches)
    length_us = _RATE_FROM_US * _RECENT_RECORDS // max(1, round(forwards))
    first_us = max(part.period.first_us, last_us - length_us)
    period = Period(first_us, part.period.last_us)

    def wanted(span: Span) -> bool:
        return not (span.first and span.last) or period.overlaps(
            span.first.unix_us, span.last.unix_us
        )

    inputs = Inputs(part.inputs.folders)
    # Rollups answer for the GPUs.
    inputs.left_out = frozenset(inputs.series(layout.GPU) + inputs.series(layout.REQUESTS))
    times = as_selection(period)
    selection = replace(part.selection, since=times.since, until=times.until)
    recording = load(
        database,
        Spans(inputs).keeping(wanted),
        selection,
        may_be_empty=True,
        unread_before_us=first_us,
    )
    # One file of host samples spans hours, and the ledger would take in every one.
    make_host_samples(recording)
    recording.database.run(
        "DELETE FROM saved_host_samples WHERE time_unix_us + period_us < $us",
        us=first_us - MINUTE_S * 10**6,
    )
    return recording
