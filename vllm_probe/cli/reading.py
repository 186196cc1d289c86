"""What the commands that read records share: their options, and loading with a progress bar."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_probe.analysis.render import terminal
from vllm_probe.cli import console

if TYPE_CHECKING:
    from vllm_probe.analysis.read.database import Database
    from vllm_probe.analysis.read.recording import Progress
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.traces.fold import Fold
    from vllm_probe.analysis.vllm_stats.summary import StatsSummary
    from vllm_probe.formats.slo import Slo

Phase = Annotated[str | None, typer.Option(help="Only this phase, such as decode.")]
Rank = Annotated[int | None, typer.Option(min=0, max=255, help="Only this tensor-parallel rank.")]
Since = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="From this time: 07:00:03 (UTC), 2026-01-02T07:00:03+02:00, Unix seconds, "
        "or 10m before the last record.",
    ),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Up to this time.")]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        "--label",
        metavar="NAME=VALUE",
        help="From Prometheus, only the series with this label. It also takes != and =~, and can "
        "be repeated. A bearer token goes in PROMETHEUS_TOKEN.",
    ),
]
Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="PATH_OR_URL...",
        help="What the probe saved; or, for any vLLM server, its URL, a Prometheus server's, its "
        "log or a saved /metrics. - is standard input.",
    ),
]
Targets = Annotated[
    str | None,
    typer.Option(
        "--slo",
        envvar="BI100_PROFILE_SLO",
        metavar="TARGETS",
        help="Latency targets in ms: any of ttft:2000,tpot:100,e2el:30000.",
    ),
]


def targets(text: str | None) -> "Slo | None":
    """Raises InputError for what is not a list of targets."""
    from vllm_probe.analysis.read.errors import InputError
    from vllm_probe.formats.slo import parse_slo

    try:
        return None if text is None else parse_slo(text)
    except ValueError as error:
        raise InputError(
            f"--slo or BI100_PROFILE_SLO: {error}. Give any of ttft:2000,tpot:100,e2el:30000."
        ) from None


@contextmanager
def workspace() -> Iterator[tuple["Database", "Progress | None"]]:
    """A database to load into, and on a terminal a progress bar that lasts as long."""
    from vllm_probe.analysis.read.database import open_database

    with console.input_errors(), open_database() as database, progress_bar() as progress:
        yield database, progress


@contextmanager
def progress_bar() -> Iterator["Progress | None"]:
    """None where standard error is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.progress import Progress

    with Progress(console=terminal.console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=None)

        def show(done: int, total: int | None) -> None:
            stage = "Analysing" if done == total else "Reading"
            bar.update(task, completed=done, total=total, description=stage)

        yield show


@contextmanager
def counter(description: str) -> Iterator[Callable[[], object]]:
    """On a terminal, a bar for work of unknown length. Call what this gives after each part."""
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), "{task.completed:.0f} done", TimeElapsedColumn()
    output = terminal.console(stderr=True)
    with Progress(*columns, console=output, transient=True, disable=not output.is_terminal) as bar:
        yield partial(bar.advance, bar.add_task(description, total=None))


def rereadable(paths: Sequence[str]) -> list[str]:
    from vllm_probe.analysis.read import pipes

    with console.input_errors():
        return pipes.rereadable(paths)


def statistics(
    paths: Sequence[str],
    selection: "Selection",
    labels: Sequence[str] | None,
    slo: str | None = None,
    *,
    apart: bool = False,
) -> "StatsSummary | None":
    """The summary of the PATHs, if they are vLLM's own statistics and not the probe's files."""
    from vllm_probe.analysis.vllm_stats.sources import read_source
    from vllm_probe.analysis.vllm_stats.summary import summarize

    with console.input_errors(), progress_bar() as progress:
        if not (source := read_source(paths, selection, labels or (), progress, apart=apart)):
            return None
        if given := targets(slo):
            source.notes.append(f"The targets ({given}) cannot be judged without the probe.")
        return summarize(source)


def traces(paths: Sequence[str], selection: "Selection | None" = None) -> "Fold | None":
    """The fold of the PATHs, if they are traces of torch's profiler."""
    from vllm_probe.analysis.read.torch_trace import find_traces

    with console.input_errors():
        if not (found := find_traces(paths)):
            return None
        from vllm_probe.analysis.traces.fold import fold

        return fold(found, selection)
