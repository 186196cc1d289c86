"""`vllm-probe summary`."""

from typing import TYPE_CHECKING, Annotated

import typer

from vllm_probe.cli import console, reading

if TYPE_CHECKING:
    from vllm_probe.analysis.traces.fold import Fold


def summary(
    paths: reading.Sources,
    phase: reading.Phase = None,
    rank: reading.Rank = None,
    since: reading.Since = None,
    until: reading.Until = None,
    label: reading.Labels = None,
    slo: reading.Targets = None,
    as_json: console.AsJson = False,
    details: Annotated[
        bool, typer.Option("--details", help="Show every cause in full, and all the tables.")
    ] = False,
    layers: Annotated[
        int | None,
        typer.Option(
            min=1, max=10_000, help="The model's layers, for `[BI100_PROFILE] name ms` lines."
        ),
    ] = None,
) -> None:
    """Whether tokens were slow, why, and what to change.

    Given traces of torch's profiler, it shows their kernels by region.
    """
    from vllm_probe.analysis.history.summary import summarize_paths
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render import vllm_stats
    from vllm_probe.analysis.render.summary import show_brief, show_details

    selection = Selection(phase, rank, since, until)
    if folded := reading.traces(paths, selection):
        show_fold(folded, as_json)
        return
    paths = reading.rereadable(paths)
    if stats := reading.statistics(paths, selection, label, slo):
        if as_json:
            console.print_json(stats.as_json())
        else:
            vllm_stats.show_summary(stats, details)
        return
    with reading.workspace() as (database, progress):
        targets = reading.targets(slo)
        result, recording = summarize_paths(database, paths, selection, progress, layers, targets)
    if as_json:
        console.print_json(result.as_json())
    # Hand-placed timers and these options ask where the time went, which only the tables say.
    elif details or recording.hand_placed or (phase, rank, layers) != (None, None, None):
        show_details(result)
    else:
        show_brief(result)


def show_fold(folded: "Fold", as_json: bool) -> None:
    from vllm_probe.analysis.render.traces import show_summary
    from vllm_probe.analysis.traces.summary import summarize_fold

    result = summarize_fold(folded)
    if as_json:
        console.print_json(result.as_json())
    else:
        show_summary(result)
