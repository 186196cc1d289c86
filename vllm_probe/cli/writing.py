"""`vllm-probe report`, `trace` and `export`: the commands that write a file."""

from pathlib import Path
from typing import Annotated

import typer

from vllm_probe.analysis.render.output import check_output, deliver
from vllm_probe.cli import console, reading

Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]


def report(
    paths: reading.Sources,
    output: Output,
    phase: reading.Phase = None,
    rank: reading.Rank = None,
    since: reading.Since = None,
    until: reading.Until = None,
    label: reading.Labels = None,
    slo: reading.Targets = None,
) -> None:
    """Write one HTML page, with plots, that works offline."""
    from vllm_probe.analysis.history.summary import summarize_paths
    from vllm_probe.analysis.read.errors import NoRecordsError
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.html import (
        plotly_script,
        render,
        render_failed_start,
        render_fold,
        render_stats,
    )

    with console.input_errors():
        check_output(paths, output)
        script, targets = plotly_script(), reading.targets(slo)
    selection = Selection(phase, rank, since, until)
    folded = reading.traces(paths, selection)
    paths = paths if folded else reading.rereadable(paths)
    stats = None if folded else reading.statistics(paths, selection, label, slo)
    with reading.workspace() as (database, progress):
        try:
            if folded:
                page, notes = render_fold(folded, script), folded.notes
            elif stats:
                page, notes = render_stats(stats, script), stats.source.notes
            else:
                summary, recording = summarize_paths(
                    database, paths, selection, progress, slo=targets
                )
                page, notes = render(summary, recording, paths, script), recording.notes
        except NoRecordsError:
            if not (failed_start := render_failed_start(paths)):
                raise
            page, notes = failed_start, []
        draft = database.scratch / "report.html"
        draft.write_text(page, encoding="utf-8", errors="replace")
        deliver(draft, output)
    _done(notes, output)


def trace(
    paths: console.Paths,
    output: Output,
    phase: reading.Phase = None,
    rank: reading.Rank = None,
    since: reading.Since = None,
    until: reading.Until = None,
) -> None:
    """Write a timeline for Perfetto, with a track for each rank."""
    from vllm_probe.analysis.history.summary import load_part
    from vllm_probe.analysis.read.history import History
    from vllm_probe.analysis.read.losses import describe_losses
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.trace import write_trace

    with reading.workspace() as (database, progress):
        check_output(paths, output)
        part = History(paths).select(Selection(phase, rank, since, until))
        recording = load_part(database, part, progress)
        recording.notes += describe_losses(recording.losses)
        draft = database.scratch / "trace.json"
        write_trace(recording, draft)
        deliver(draft, output)
    _done(recording.notes, output)


def export(
    paths: console.Paths,
    output: Output,
    phase: reading.Phase = None,
    rank: reading.Rank = None,
    since: reading.Since = None,
    until: reading.Until = None,
    slo: reading.Targets = None,
) -> None:
    """Write tables of the forwards, regions, requests and steps.

    They go to F.parquet, F.regions.parquet, F.requests.parquet and F.steps.parquet.
    A name that ends in .csv gives CSV.
    """
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.file_set import deliver_all
    from vllm_probe.analysis.render.tables import NAMES, read_tables, write_table

    selection = Selection(phase, rank, since, until)
    outputs = [output, *(output.parent / f"{output.stem}.{n}{output.suffix}" for n in NAMES[1:])]
    with reading.workspace() as (database, progress):
        for each in outputs:
            check_output(paths, each)
        tables, notes = read_tables(database, paths, selection, reading.targets(slo), progress)
        drafts = [database.scratch / f"draft-{name}" for name in NAMES]
        for name, draft in zip(NAMES, drafts, strict=True):
            write_table(tables[name], draft, as_csv=output.suffix.lower() == ".csv")
        deliver_all(drafts, outputs)
    _done(notes, *outputs)


def _done(notes: list[str], *outputs: Path) -> None:
    for note in notes:
        console.warn(note)
    *others, last = map(str, outputs)
    console.line(f"Wrote {', '.join(others)} and {last}." if others else f"Wrote {last}.")
