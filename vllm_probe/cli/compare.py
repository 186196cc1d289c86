"""`vllm-probe compare`."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from vllm_probe.cli import console, reading

if TYPE_CHECKING:
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.traces.compare import TraceComparison


def compare(
    base: Annotated[str, typer.Argument(help="The earlier run: a folder, a file, a trace, or -.")],
    new: Annotated[
        str | None,
        typer.Argument(help="The run to judge against it. Leave it out for two periods of BASE."),
    ] = None,
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PCT",
            min=0,
            help="Exit 1 if NEW died, or if like-shaped forwards or a region are this much slower.",
        ),
    ] = None,
    as_json: console.AsJson = False,
    base_since: Annotated[
        str | None, typer.Option(metavar="TIME", help="The base period's start, such as 8d.")
    ] = None,
    base_until: Annotated[str | None, typer.Option(metavar="TIME", help="Its end.")] = None,
    since: reading.Since = None,
    until: reading.Until = None,
) -> None:
    """Why latency changed between two runs or periods, and what got slower on like-shaped work."""
    from vllm_probe.analysis.compare import DEFAULT_THRESHOLD_PERCENT
    from vllm_probe.analysis.read.errors import STDIN, InputError
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.read.torch_trace import find_traces
    from vllm_probe.analysis.render.compare import show
    from vllm_probe.analysis.render.traces import show_comparison

    threshold = DEFAULT_THRESHOLD_PERCENT if fail_above is None else fail_above
    with console.input_errors():
        if not math.isfinite(threshold):
            raise InputError(f"--fail-above {threshold} is not a percentage.")
        periods = Selection(since=base_since, until=base_until), Selection(since=since, until=until)
        if new is None and base_until is None and since is None:
            raise InputError(
                "Give a second PATH, or two periods of this one, such as --base-since 8d "
                "--base-until 7d --since 1d."
            )
        new = base if new is None else new
        if base == new == STDIN:
            raise InputError("Only one of BASE and NEW can be standard input.")
        if not (of_traces := bool(find_traces([base, new]))):
            result = _compare_records(base, new, periods, threshold)
        elif any(period.has_times for period in periods):
            raise InputError("A trace is compared whole, so periods do not apply to it.")
        else:
            traces = _compare_traces(base, new, threshold)
            result = msgspec.to_builtins(traces)
    if as_json:
        console.print_json(result)
    elif of_traces:
        show_comparison(traces)
    else:
        show(result)
    if fail_above is not None:
        _gate(result)


def _gate(result: dict[str, Any]) -> None:
    """Exit 1 if the new run died or got slower, and 2 if the input cannot show that it did not."""
    from vllm_probe.analysis.read.errors import InputError

    if result["new"].get("failures") or (result["regressions"] and result["comparable"]):
        raise typer.Exit(1)
    with console.input_errors():
        if result.get("busy_host"):
            raise InputError("The gate cannot judge: the new run's host was busy.")
        if not result["comparable"]:
            raise InputError("The gate cannot judge: too few forwards are like-shaped.")
        for side in ("new", "base"):
            if result[side].get("lost") or result[side].get("not_recorded"):
                raise InputError(
                    f"The gate cannot judge: some of the {side} run's data is missing. Record it "
                    "again, or give a period that lost nothing."
                )


def _compare_records(
    base: str, new: str, periods: tuple["Selection", "Selection"], threshold: float
) -> dict[str, Any]:
    from vllm_probe.analysis import compare as analysis

    with reading.workspace() as (database, progress):
        sides = analysis.select_sides(base, new, *periods)
        return analysis.compare(database, *sides, threshold, progress)


def _compare_traces(base: str, new: str, threshold: float) -> "TraceComparison":
    from vllm_probe.analysis.read.torch_trace import find_traces
    from vllm_probe.analysis.traces.compare import compare_folds
    from vllm_probe.analysis.traces.fold import fold

    return compare_folds(fold(find_traces([base])), fold(find_traces([new])), threshold)
