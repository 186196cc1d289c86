"""What `stalls` finds in launch folders, logs and pods."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from vllm_probe.analysis.read.blind_spots import find_blind_spots
from vllm_probe.analysis.read.database import open_database
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.failures import find_failures
from vllm_probe.analysis.read.losses import describe_losses, find_losses
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.recording import load
from vllm_probe.analysis.read.selection import ALL_TIME, Period, Selection
from vllm_probe.analysis.read.spans import Spans
from vllm_probe.analysis.read.stuck import find_stuck
from vllm_probe.analysis.stalls.causes import each_suspension_once, rename_by_cause, suspensions
from vllm_probe.analysis.stalls.gate import judge
from vllm_probe.analysis.stalls.log import StallReader
from vllm_probe.analysis.stalls.places import Found, Place, group
from vllm_probe.formats import layout


@dataclass(frozen=True)
class Stalls:
    places: list[Place]
    threshold_s: float
    # Whether the places were judged against an allowlist.
    gated: bool
    skipped: int
    notes: list[str]
    # Why the input may lack some stalls, so that it cannot pass a gate.
    missing: list[str]

    def as_json(self) -> dict[str, Any]:
        return {
            "rows": [asdict(place) for place in self.places],
            "skipped": self.skipped,
            "missing": self.missing,
        }


def find_stalls(
    inputs: Inputs,
    pod_logs: Iterable[Path],
    threshold_s: float,
    allowlist: dict[str, int],
    selection: Selection,
) -> Stalls:
    """`selection` is for the inputs. kubectl has applied it to the pods' logs."""
    reader = StallReader(threshold_s)
    files = chain(inputs.series(layout.STALLS), inputs.files)
    stalls: Iterable[Found] = (stall for file in files for stall in reader.read(file))
    if inputs.folders:
        suspended = (stall for stall in suspensions(inputs) if stall.seconds >= threshold_s)
        stalls = chain(stalls, suspended)
    period = ALL_TIME
    if selection.has_times:
        stalls, period = _selected(list(stalls), inputs, selection)
    if inputs.folders:
        stalls = each_suspension_once(_with_causes(list(stalls), inputs))
    places = group(chain(stalls, (stall for file in pod_logs for stall in reader.read(file))))
    if allowlist:
        judge(places, allowlist)
    notes = inputs.chosen + inputs.notes + reader.damage.notes()
    if reader.skipped:
        notes.append(f"Lines that were torn or invalid, skipped: {reader.skipped:,}.")
    if not places and not inputs.folders:
        notes.append(
            f"Read {reader.lines:,} lines. asyncio logs stalls only in debug mode "
            "(PYTHONASYNCIODEBUG=1), and the probe saves its own in the launch folder."
        )
    missing = _missing(inputs, period) if inputs.folders else []
    if not (reader.lines or any(Spans(inputs).files.values())):
        missing.append("There is nothing to judge: the input is empty, or served no request.")
    return Stalls(places, threshold_s, bool(allowlist), reader.skipped, notes, missing)


def _missing(inputs: Inputs, period: Period) -> list[str]:
    """A stall is saved when it ends, so a server that died or is stuck may hide the worst one."""
    found = [failure.text for failure in find_failures(Inputs(inputs.folders), period)]
    if (stuck := find_stuck(inputs.folders)) and stuck.time_unix_us <= period.last_us:
        found.append(stuck.describe())
    found += [spot.text for spot in find_blind_spots(inputs.folders) if spot.no_records]
    return found + describe_losses(find_losses(inputs.folders, period))


def _selected(
    stalls: list[Found], inputs: Inputs, selection: Selection
) -> tuple[list[Found], Period]:
    periods = [stall.period for stall in stalls if stall.period]
    if len(periods) < len(stalls):
        raise InputError(
            "A log's stalls have no date, so --since and --until cannot apply. Give the launch "
            "folder, or cut the log."
        )
    known = [*periods, *filter(None, [Spans(inputs).held(layout.RECORDS)])]
    if not known:
        return [], ALL_TIME
    whole = Period(min(p.first_us for p in known), max(p.last_us for p in known))
    period = selection.window(whole, whole.last_us, inputs.notes).period
    return [stall for stall in stalls if stall.period and period.overlaps(*stall.period)], period


def _with_causes(stalls: list[Found], inputs: Inputs) -> list[Found]:
    """Only the records around slow forwards are read."""
    slow = [stall.period for stall in stalls if stall.period and stall.forward]
    if not slow:
        return stalls
    near = Spans(Inputs(inputs.folders)).keeping(lambda span: any(map(span.overlaps, slow)))
    with open_database() as database:
        return rename_by_cause(stalls, load(database, near, may_be_empty=True))
