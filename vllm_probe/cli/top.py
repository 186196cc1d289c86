"""`vllm-probe top`."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_probe.analysis.render import terminal
from vllm_probe.cli import console, reading
from vllm_probe.cli.serve_metrics import newest_readings

if TYPE_CHECKING:
    from vllm_probe.analysis.top import Engine, Server, Snapshot
    from vllm_probe.analysis.vllm_stats.replica import Source

_REFRESH_S = 2
# A server updates its counters once a second, so a shorter period would give a poor rate.
_ONCE_S = 5
_WIDTH = 80


def top(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH_OR_URL...",
            help="A server's BI100_PROFILE_DIR or URL, a Prometheus server, or a plain log.",
        ),
    ],
    label: reading.Labels = None,
    slo: reading.Targets = None,
) -> None:
    """A live view of one server or several. Off a terminal it prints once."""
    from vllm_probe.analysis.top import read_all

    with console.input_errors():
        servers = [
            server for source in dict.fromkeys(sources) for server in _servers(source, label or [])
        ]
        for server in servers:
            server.slo = reading.targets(slo)
    engines = read_all(servers)
    if terminal.console().is_terminal:
        with suppress(KeyboardInterrupt):
            _follow(servers, engines)
    else:
        _print_once(servers, engines)


def _servers(source: str, labels: list[str]) -> list["Server"]:
    from vllm_probe.analysis.read.endpoint import is_url
    from vllm_probe.analysis.read.errors import InputError
    from vllm_probe.analysis.read.paths import launches, resolve, running_beside, server_directories
    from vllm_probe.analysis.top import Server

    if is_url(source) and not Path(source).is_dir():
        return [Server.at(source, labels)]
    if not resolve([source]).folders:
        read_file(source)
        return [Server(source, partial(read_file, source))]
    directory, *others = server_directories(Path(source))
    if others:
        raise InputError(
            f"{source} holds several servers' directories. Give each, as in {source}/*."
        )
    found = launches(directory)
    if beside := running_beside(found) if found else []:
        folders = [each[0] for each in (*beside, found[-1])]
        return [Server(folder.name, partial(read_folder, folder)) for folder in folders]
    return [Server(source, partial(read_folder, directory))]


def read_file(path: str) -> "Source":
    """A saved scrape, or the end of a plain log."""
    from vllm_probe.analysis.read.errors import InputError
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.top import LATELY
    from vllm_probe.analysis.vllm_stats.sources import read_source

    with suppress(InputError):
        if source := read_source([path], LATELY, every_start=False):
            return source
    if source := read_source([path], Selection()):
        return source
    raise InputError(
        f"{path} is a file with no statistics of vLLM's, or with the probe's records. Give a "
        "server's folder or URL, or run `summary`."
    )


def read_folder(directory: Path) -> "Snapshot":
    """The newest launch, from its processes' memory or else from their saved states."""
    from vllm_probe.agent.metrics.exposition import StateCollector, true_at_s
    from vllm_probe.analysis.read.endpoint import ScrapeError
    from vllm_probe.analysis.read.errors import InputError
    from vllm_probe.analysis.read.failures import find_failures
    from vllm_probe.analysis.read.paths import resolve
    from vllm_probe.analysis.read.reader import flags_of
    from vllm_probe.analysis.read.stuck import find_stuck
    from vllm_probe.analysis.top import Snapshot

    def unreadable(error: Exception) -> None:
        raise ScrapeError("its folder is gone, or its state files are damaged") from error

    try:
        inputs, readings = resolve([directory]), newest_readings(directory)
        folders, failures = inputs.folders, find_failures(inputs)
    except (InputError, OSError) as error:
        unreadable(error)
    return Snapshot(
        StateCollector(lambda: readings, unreadable).text(),
        true_at_s(readings),
        flags_of(inputs),
        find_stuck(folders),
        any(reading.running for reading in readings),
        failures,
        inputs,
    )


def _print_once(servers: list["Server"], engines: list["Engine"]) -> None:
    from vllm_probe.analysis.render.top import screen
    from vllm_probe.analysis.top import read_all

    is_stuck = any(f.kind in ("stuck", "crash") for engine in engines for f in engine.findings)
    if not is_stuck and any(engine.is_live for engine in engines):
        # Without the probe, a queue is known only at the moments that are read.
        readings = 1 if all(engine.has_probe for engine in engines) else 2 * _ONCE_S
        for _ in range(readings):
            time.sleep(_ONCE_S / readings)
            engines = read_all(servers)
    for text, _ in screen(engines, _WIDTH):
        console.say(text)
    if all(engine.row is None for engine in engines):
        raise typer.Exit(2)


def _follow(servers: list["Server"], engines: list["Engine"]) -> None:
    from rich.live import Live
    from rich.text import Text

    from vllm_probe.analysis.render.top import screen
    from vllm_probe.analysis.top import read_all

    output = terminal.console()
    with Live(console=output, auto_refresh=False, vertical_overflow="ellipsis") as live:
        while True:
            lines = screen(engines, min(output.width, terminal.MAX_TEXT_WIDTH))
            frame = Text("\n").join(Text(text, style or "") for text, style in lines)
            live.update(frame, refresh=True)
            time.sleep(_REFRESH_S)
            engines = read_all(servers)
