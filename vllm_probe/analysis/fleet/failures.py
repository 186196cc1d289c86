"""The replicas that died or went silent. Such a one may have left no record at all."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_probe.analysis.fleet.replicas import place_of
from vllm_probe.analysis.read.blocks import Damage, read_blocks
from vllm_probe.analysis.read.failures import (
    Failure,
    LoggedFailures,
    find_failures,
    unknown_after_us,
)
from vllm_probe.analysis.read.history import History
from vllm_probe.analysis.read.paths import Inputs, last_beat_us
from vllm_probe.analysis.read.selection import Period
from vllm_probe.wording import iso_time

# Copying a fleet's folders one after another takes less than this.
_SILENT_FROM_US = 600 * 10**6
_MAX_NAMED = 3
_OUTCOMES = {
    "failed": "failed",
    "silent": "went silent before the others",
    "restarted": "failed, and started again",
}


@dataclass(frozen=True)
class FailedReplica:
    # That of its place.
    name: str
    outcome: str
    text: str
    advice: str


def fleet_failures(history: History, period: Period) -> list[FailedReplica]:
    """The worst come first."""
    inputs, found = history.inputs, list[tuple[str, str, Failure]]()
    latest_us = last_beat_us(inputs.folders) or 0
    for server in history.servers:
        folders = [f for each in server for f in each.folders if f in inputs.folders]
        directories = [each for each in inputs.directories if each == folders[0].parent]
        own = find_failures(Inputs(folders, directories=directories), period)
        found += [(place_of(server), "restarted" if f.restarted else "failed", f) for f in own]
        beat_us = None if own else unknown_after_us(folders, period)
        if beat_us and latest_us - beat_us >= _SILENT_FROM_US:
            text = (
                f"It last reported at {iso_time(beat_us)} and has no mark of a stop, while another "
                f"went on until {iso_time(latest_us)}. It was killed, or this copy of it is older."
            )
            found.append(
                (place_of(server), "silent", Failure(text, "Check whether it still runs."))
            )
    for path in filter(Path.is_file, inputs.files):
        logged = LoggedFailures()
        for block in read_blocks(path, Damage()):
            logged.add(block)
        found += [(path.name, "failed", failure) for failure in logged.failures]
    return [
        FailedReplica(name, outcome, failure.text, failure.advice)
        for name, outcome, failure in sorted(found, key=lambda each: [*_OUTCOMES].index(each[1]))
    ]


def describe_failures(failures: list[FailedReplica]) -> Iterator[str]:
    for outcome, words in _OUTCOMES.items():
        if names := list(dict.fromkeys(f.name for f in failures if f.outcome == outcome)):
            more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
            yield f"{', '.join(names[:_MAX_NAMED])}{more} {words}."
