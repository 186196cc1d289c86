"""`vllm-probe report`, `trace` and `export`: the commands that write a file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_probe.analysis.render.output import check_output, deliver
from vllm_probe.cli import console, reading

if TYPE_CHECKING:
    from vllm_probe.analysis.read.selection import Selection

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
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.trace import write_trace

    _write_raw(paths, Selection(phase, rank, since, until), write_trace, [output])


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
    from vllm_probe.analysis.render.tables import write_tables

    write = partial(write_tables, as_csv=output.suffix.lower() == ".csv")
    outputs = [output, output.with_name(f"{output.stem}.regions{output.suffix}")]
    _write_raw(paths, Selection(phase, rank, since, until), write, outputs, verbatim=True)


def _write_raw(
    paths: list[str],
    selection: "Selection",
    write: Callable[..., None],
    outputs: list[Path],
    verbatim: bool = False,
) -> None:
    """`write` takes the raw records and a draft of each file. Rollups cannot serve it."""
    from vllm_probe.analysis.history.summary import load_part
    from vllm_probe.analysis.read.history import History
    from vllm_probe.analysis.read.losses import describe_losses

    with reading.workspace() as (database, progress):
        for output in outputs:
            check_output(paths, output)
        part = History(paths).select(selection)
        recording = load_part(database, part, progress, verbatim=verbatim)
        recording.notes += describe_losses(recording.losses)
        drafts = [database.scratch / f"draft-{number}" for number in range(len(outputs))]
        write(recording, *drafts)
        for draft, output in zip(drafts, outputs, strict=True):
            deliver(draft, output)
    _done(recording.notes, *outputs)


def _done(notes: list[str], *outputs: Path) -> None:
    for note in notes:
        console.warn(note)
    console.line(f"Wrote {' and '.join(map(str, outputs))}.")
