"""`vllm-probe serve-metrics`."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.cli import console
from vllm_probe.formats import layout

if TYPE_CHECKING:
    from vllm_probe.agent.metrics.exposition import Reading

_MOST_NODES = 32


def serve_metrics(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The server's BI100_PROFILE_DIR, or one launch.")
    ],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")],
    host: Annotated[
        str, typer.Option(help="Use 0.0.0.0 to be reached from outside.")
    ] = "127.0.0.1",
) -> None:
    """Serve /metrics for a node that has no API server. It follows the newest launch."""
    from prometheus_client import CollectorRegistry, exposition, start_http_server

    from vllm_probe.adapters.patches import PATCHES
    from vllm_probe.adapters.scrape import export_metrics

    registry = CollectorRegistry()
    registry.register(
        export_metrics(
            lambda: newest_readings(directory), lambda error: console.warn(repr(error)), PATCHES
        )
    )
    exposition.choose_encoder = _prefer_plain_text(exposition.choose_encoder)  # type: ignore[assignment]
    with console.input_errors():
        if not directory.is_dir():
            raise InputError(
                f"{directory} is not a directory. Give the server's BI100_PROFILE_DIR."
            )
        try:
            start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    console.say(f"Serving the metrics of {directory} at http://{host}:{port}/metrics")
    threading.Event().wait()


def newest_readings(directory: Path) -> list["Reading"]:
    """Read this host's newest launch. On shared storage, other nodes' folders are there too."""
    from vllm_probe.agent.launch import this_host
    from vllm_probe.agent.metrics.exposition import saved_readings
    from vllm_probe.agent.peers import shared_readings

    host = this_host()
    folders = layout.launch_folders(directory) or [directory]
    for folder in reversed(folders[-_MOST_NODES:]):
        saved, shared = saved_readings(folder), shared_readings(folder.name)
        if shared or any(layout.state_file(folder, host, pid).exists() for pid in saved):
            # Memory is more current, but a process may have none, or a sidecar may not see it.
            return list((saved | shared).values())
    return list(saved_readings(folders[-1]).values())


def _prefer_plain_text(choose: Callable[[str], Any]) -> Callable[[str], Any]:
    """Answer in plain text if the client takes it, as vLLM does. Only that has every bucket."""
    return lambda accept: choose("" if "text/plain" in (accept or "") else accept)
