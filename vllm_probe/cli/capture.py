"""`vllm-probe capture`."""

import sys
import time
from typing import Annotated

import typer
from msgspec import to_builtins

from vllm_probe.cli import console

# For how long someone at a terminal can call the first capture on a GPU off.
_SECOND_THOUGHTS_S = 5


def capture(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="A running server's launch folder, or the directory above it."
        ),
    ],
    steps: Annotated[
        int, typer.Option(metavar="N", help="How many steps to trace, up to 50.")
    ] = 10,
    wait: Annotated[
        int,
        typer.Option(
            metavar="SECONDS",
            min=1,
            max=3600,
            help="How long to wait for the server to run a step.",
        ),
    ] = 20,
    as_json: console.AsJson = False,
) -> None:
    """Trace a running server's next steps, and show their kernels by region.

    On a GPU, the tracer stays attached until the server restarts.
    """
    from vllm_probe.agent.peers import tell_to_look_for_capture
    from vllm_probe.analysis.capture import take_capture
    from vllm_probe.analysis.render.traces import show_summary
    from vllm_probe.analysis.traces.fold import fold
    from vllm_probe.analysis.traces.summary import summarize_fold

    with console.input_errors():
        taken = take_capture(path, steps, wait, tell_to_look_for_capture, _warn)
        speed = taken.measure_speed()
        folded = fold(taken.traces)
    folded.notes += taken.notes(folded, speed)
    summary = summarize_fold(folded)
    if as_json:
        console.print_json(
            summary.as_json() | {"capture": taken.facts() | {"speed": to_builtins(speed)}}
        )
        return
    show_summary(summary)
    console.say()
    console.line("Saved, for `vllm-probe summary` or https://ui.perfetto.dev:")
    for trace in taken.traces:
        console.line(f"  {trace}")


def _warn(text: str) -> None:
    """It never reads standard input, and does not hold a script up."""
    console.warn(text)
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        console.warn(f"It begins in {_SECOND_THOUGHTS_S} s. Press Ctrl-C to do without.")
        time.sleep(_SECOND_THOUGHTS_S)
