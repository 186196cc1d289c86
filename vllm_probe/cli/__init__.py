"""The `vllm-probe` command."""

import errno
import gc
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from vllm_probe.cli.capture import capture
from vllm_probe.cli.compare import compare
from vllm_probe.cli.console import warn
from vllm_probe.cli.doctor import doctor
from vllm_probe.cli.explain import explain
from vllm_probe.cli.fleet import fleet
from vllm_probe.cli.nccl_check import nccl_check
from vllm_probe.cli.plan import PLAN_SETTINGS, plan
from vllm_probe.cli.serve_metrics import serve_metrics
from vllm_probe.cli.stalls import stalls
from vllm_probe.cli.summary import summary
from vllm_probe.cli.top import top
from vllm_probe.cli.why import why
from vllm_probe.cli.writing import export, report, trace

app = typer.Typer(
    help="A profiler and flight recorder for vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"vllm-probe {metadata.version('vllm-probe')}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Why is it slow?": [summary, why, top, stalls, capture],
    "How much can it take, and what will a flag do?": [plan],
    "Why did it fail?": [explain],
    "What changed, and which replica differs?": [compare, fleet],
    "Export": [report, trace, export],
    "Set up": [doctor, nccl_check, serve_metrics],
}
for question, commands in _COMMANDS.items():
    for command in commands:
        settings = PLAN_SETTINGS if command is plan else None
        app.command(rich_help_panel=question, context_settings=settings)(command)


def main() -> None:
    # Imports and reading make many objects and few cycles, so frequent collections find nothing.
    gc.set_threshold(100_000)
    try:
        app()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Python would try again, as it exits, to write what is left.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        warn(f"Error: Cannot write {error.filename or 'the output'}: {error.strerror}.", "red")
        sys.exit(2)
