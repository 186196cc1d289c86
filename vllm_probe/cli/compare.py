"""`vllm-probe compare`."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from vllm_probe.cli import console, reading

if TYPE_CHECKING:
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.vllm_stats.compare import StatsComparison

_LATENCY = "--fail-latency-above"


def compare(
    base: Annotated[
        str, typer.Argument(help="The earlier run: a folder, a file, a trace, a URL, or -.")
    ],
    new: Annotated[
        str | None,
        typer.Argument(help="The run to judge against it. Leave it out for two periods of BASE."),
    ] = None,
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PCT",
            min=0,
            help="Exit 1 if NEW died, or if a forward or a region is this much slower.",
        ),
    ] = None,
    fail_latency_above: Annotated[
        float | None,
        typer.Option(
            metavar="PCT",
            min=0,
            help="Exit 1 if NEW died, or if a p50 or p99 that users felt is this much longer.",
        ),
    ] = None,
    as_json: console.AsJson = False,
    base_since: Annotated[
        str | None, typer.Option(metavar="TIME", help="The base period's start, such as 8d.")
    ] = None,
    base_until: Annotated[str | None, typer.Option(metavar="TIME", help="Its end.")] = None,
    since: reading.Since = None,
    until: reading.Until = None,
    label: reading.Labels = None,
    slo: reading.Targets = None,
) -> None:
    """Why latency changed between two runs or periods: the traffic, or the server's speed."""
    from vllm_probe.analysis import compare as analysis
    from vllm_probe.analysis.read.errors import STDIN, InputError
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.read.torch_trace import find_traces
    from vllm_probe.analysis.render import vllm_stats
    from vllm_probe.analysis.render.compare import show
    from vllm_probe.analysis.render.traces import show_comparison
    from vllm_probe.analysis.traces.compare import compare_folds
    from vllm_probe.analysis.traces.fold import fold

    threshold = analysis.DEFAULT_THRESHOLD_PERCENT if fail_above is None else fail_above
    with console.input_errors():
        for option, value in {"--fail-above": threshold, _LATENCY: fail_latency_above or 0}.items():
            if not math.isfinite(value):
                raise InputError(f"{option} {value} is not a percentage.")
        periods = Selection(since=base_since, until=base_until), Selection(since=since, until=until)
        if new is None and base_until is None and since is None:
            raise InputError(
                "Give a second PATH, or two periods of this one, such as --base-since 8d "
                "--base-until 7d --since 1d."
            )
        new = base if new is None else new
        if base == new == STDIN:
            raise InputError("Only one of BASE and NEW can be standard input.")
        if not (are_traces := find_traces([base, new])):
            base, new = (
                reading.rereadable([base]) * 2 if base == new else reading.rereadable([base, new])
            )
        if not are_traces and (stats := _of_statistics(base, new, periods, label, slo)):
            result, draw = stats.as_json(), partial(vllm_stats.show_comparison, stats)
        elif not are_traces:
            with reading.workspace() as (database, progress):
                sides = analysis.select_sides(base, new, *periods)
                comparison = analysis.compare(
                    database, *sides, threshold, progress, reading.targets(slo)
                )
            result, draw = comparison.as_json(), partial(show, comparison)
        elif any(period.has_times for period in periods):
            raise InputError("A trace is compared whole, so periods do not apply to it.")
        else:
            traces = compare_folds(fold(find_traces([base])), fold(find_traces([new])), threshold)
            result, draw = msgspec.to_builtins(traces), partial(show_comparison, traces)
    if as_json:
        console.print_json(result)
    else:
        draw()
    if fail_above is not None or fail_latency_above is not None:
        _gate(result, fail_above is not None, fail_latency_above)


def _of_statistics(
    base: str,
    new: str,
    periods: "tuple[Selection, Selection]",
    labels: list[str] | None,
    slo: str | None,
) -> "StatsComparison | None":
    """Within one source, a period that lacks its inner end reaches to the other period."""
    from vllm_probe.analysis.read.errors import InputError
    from vllm_probe.analysis.vllm_stats.compare import StatsComparison

    before, after = periods
    before.check("--base-")
    if base == new:
        before = replace(before, until=before.until or after.since)
        after = replace(after, since=after.since or before.until)
    sides = (
        reading.statistics([base], before, labels),
        reading.statistics([new], after, labels, slo),
    )
    if sides[0] and sides[1]:
        return StatsComparison(sides[0], sides[1])
    if any(sides):
        raise InputError(
            "One side is the probe's records and the other vLLM's own statistics, which are not "
            "measured alike. Give two of a kind."
        )
    return None


def _gate(result: dict[str, Any], on_speed: bool, latency_percent: float | None) -> None:
    """Exit 1 if the new run died or got slower, and 2 if the input cannot show that it did not."""
    from vllm_probe.analysis.read.errors import InputError

    felt = result.get("felt")
    if latency_percent is not None and felt and felt[0]["change_percent"] > latency_percent:
        rise = "{wait} {statistic} rose by {change_percent:.1f}%".format_map(felt[0])
        typer.echo(f"The gate fails: {rise}.", err=True)
        raise typer.Exit(1)
    is_slower = on_speed and result["regressions"] and result["comparable"]
    if result["new"].get("failures") or is_slower:
        raise typer.Exit(1)
    with console.input_errors():
        if latency_percent is not None and not felt:
            raise InputError("The gate cannot judge: an input has too few of its users' waits.")
        if on_speed and result.get("busy_host"):
            raise InputError("The gate cannot judge: the new run's host was busy.")
        if on_speed and "source" in result["new"]:
            raise InputError(f"The gate cannot judge steps without the probe. Use {_LATENCY}.")
        if on_speed and not result["comparable"]:
            raise InputError("The gate cannot judge: too few batches are of the same size.")
        for side in ("new", "base"):
            if result[side].get("lost") or result[side].get("not_recorded"):
                raise InputError(
                    f"The gate cannot judge: some of the {side} run's data is missing. Record it "
                    "again, or give a period that lost nothing."
                )
