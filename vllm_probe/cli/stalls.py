"""`vllm-probe stalls`."""

from typing import Annotated

import typer

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.cli import console, reading


def stalls(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH...",
            help="A launch folder, a directory above it, a log, an archive, or - for standard "
            "input.",
        ),
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHERE=N",
            help="Allow N stalls whose name or place contains WHERE. With any, others exit with 1.",
        ),
    ] = None,
    threshold: Annotated[
        float, typer.Option(metavar="SECONDS", help="Leave out shorter stalls.")
    ] = 0.1,
    pods: Annotated[
        str | None, typer.Option(metavar="SELECTOR", help="Read these pods' logs with kubectl.")
    ] = None,
    since: reading.Since = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --pods. Default: kubectl's own.")
    ] = None,
    as_json: console.AsJson = False,
    until: reading.Until = None,
) -> None:
    """Show what blocked the event loop, GC pauses and slow forwards, grouped by place."""
    from vllm_probe.analysis.read.paths import resolve
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.render.stalls import show
    from vllm_probe.analysis.stalls import find_stalls
    from vllm_probe.analysis.stalls.gate import parse_allowlist
    from vllm_probe.analysis.stalls.pods import pod_logs

    with console.input_errors():
        if not paths and pods is None:
            raise InputError("Give a PATH, - for standard input, or --pods SELECTOR.")
        if pods is None and namespace is not None:
            raise InputError("--namespace goes with --pods.")
        if pods is not None and until is not None:
            raise InputError("--until cannot go with --pods: kubectl has no such option.")
        selection = Selection(since=since, until=until)
        selection.check()
        if not 0 <= threshold < float("inf"):
            raise InputError(f"--threshold must be 0 seconds or more, not {threshold}.")
        allowlist = parse_allowlist(allow or [])
        inputs = resolve(paths or [])
        logs = () if pods is None else pod_logs(pods, since, namespace, inputs.notes)
        found = find_stalls(inputs, logs, threshold, allowlist, selection)
    for note in found.notes:
        console.warn(note)
    if as_json:
        console.print_json(found.as_json())
    else:
        show(found)
    if any(place.offending for place in found.places):
        raise typer.Exit(1)
    with console.input_errors():
        if found.gated and found.missing:
            raise InputError(f"The gate cannot judge. {found.missing[0]}")
