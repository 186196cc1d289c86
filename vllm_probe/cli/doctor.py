"""`vllm-probe doctor`."""

import contextlib
import sys
from dataclasses import asdict
from pathlib import Path

import typer

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.cli import console, reading
from vllm_probe.formats import layout

_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def doctor(as_json: console.AsJson = False) -> None:
    """Whether the probe will attach here, what it will see, and why not. Exits 1 if it will not."""
    from vllm_probe.adapters.doctor import examine

    # Importing vLLM prints to standard output.
    with contextlib.redirect_stdout(sys.stderr):
        report = examine()
    latest = _latest_launch(report.directory)
    if as_json:
        console.print_json(
            {
                "will_attach": report.will_attach,
                "checks": [asdict(check) for check in report.checks],
                "modes": {flags: seen.model_dump() for flags, seen in report.modes.items()},
                "latest_launch": latest,
            }
        )
    else:
        for check in report.checks:
            console.line(f"{check.status:<8}{check.text}", _STYLES[check.status])
        for flags, seen in report.modes.items():
            console.say(f"\nA typical decoder, with {flags}", "bold")
            console.line(seen.describe())
        if latest:
            console.say(f"\nThe newest launch in {report.directory}", "bold")
            for text in latest:
                console.line(text)
    raise typer.Exit(0 if report.will_attach else 1)


def _latest_launch(directory: Path) -> list[str]:
    """How much is unattributed depends on the model, so only a real run can tell."""
    from vllm_probe.analysis.read.recording import load
    from vllm_probe.analysis.read.selection import Selection
    from vllm_probe.analysis.summary import summarize

    if not layout.launch_folders(directory):
        return []
    with reading.workspace() as (database, progress):
        try:
            recording = load(database, [str(directory)], Selection(), progress=progress)
        except InputError as error:
            return [str(error)]
        return list(summarize(recording).regions.lines)
