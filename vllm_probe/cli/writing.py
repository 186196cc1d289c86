"""`vllm-probe report`, `trace` and `export`: the commands that write a file."""

from pathlib import Path
from typing import Annotated

import typer

from vllm_probe.cli import console, reading

Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]


def report(
    paths: console.Paths,
    output: Output,
    phase: reading.Phase = None,
    rank: reading.Rank = None,
    since: reading.Since = None,
    until: reading.Until = None,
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
    )
    from vllm_probe.analysis.render.output import check_output, deliver

    with console.input_errors():
        check_output(paths, output)
        script = plotly_script()
    selection = Selection(phase, rank, since, until)
    folded = reading.traces(paths, selection)
    with reading.workspace() as (database, progress):
        try:
            if folded:
                page, notes = render_fold(folded, script), folded.notes
            else:
                summary, recording = summarize_paths(database, paths, selection, progress)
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
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.output import check_output, deliver
    from vllm_probe.analysis.render.trace import write_trace

    with console.input_errors():
        check_output(paths, output)
    with reading.recording(paths, Selection(phase, rank, since, until)) as recording:
        draft = recording.database.scratch / "trace.json"
        notes = write_trace(recording, draft)
        deliver(draft, output)
    _done(recording.notes + notes, output)


def export(
    paths: console.Paths,
    output: Output,
    phase: reading.Phase = None,
    rank: reading.Rank = None,
    since: reading.Since = None,
    until: reading.Until = None,
) -> None:
    """Write the forwards to F.parquet, and their regions to F.regions.parquet.

    A name that ends in .csv gives both tables as CSV.
    """
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.output import check_output, deliver
    from vllm_probe.analysis.render.tables import regions_path, write_tables

    with console.input_errors():
        check_output(paths, output)
        check_output(paths, regions := regions_path(output))
    with reading.recording(paths, Selection(phase, rank, since, until), verbatim=True) as recording:
        draft = recording.database.scratch / "export"
        write_tables(recording, draft, regions_path(draft), as_csv=output.suffix.lower() == ".csv")
        deliver(draft, output)
        deliver(regions_path(draft), regions)
    _done(recording.notes, output, regions)


def _done(notes: list[str], *outputs: Path) -> None:
    for note in notes:
        console.warn(note)
    console.line(f"Wrote {' and '.join(map(str, outputs))}.")
