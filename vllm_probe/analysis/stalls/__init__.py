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
from vllm_probe.analysis.stalls.log import HoldReader
from vllm_probe.analysis.stalls.places import Hold, Place, group
from vllm_probe.formats import layout
from vllm_probe.formats.stall import Stall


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
    reader = HoldReader(threshold_s)
    files = chain(inputs.series(layout.STALLS), inputs.files)
    holds: Iterable[Hold] = (hold for file in files for hold in reader.read(file))
    if inputs.folders:
        suspended = (hold for hold in suspensions(inputs) if hold.seconds >= threshold_s)
        holds = chain(holds, suspended)
    period = ALL_TIME
    if selection.has_times:
        holds, period = _selected(list(holds), inputs, selection)
    if inputs.folders:
        holds = each_suspension_once(_with_causes(list(holds), inputs))
    places = group(chain(holds, (hold for file in pod_logs for hold in reader.read(file))))
    if allowlist:
        judge(places, allowlist)
    notes = inputs.notes + reader.damage.notes()
    if reader.skipped:
        notes.append(f"Lines that were torn or invalid, skipped: {reader.skipped:,}.")
    if not places and not inputs.folders:
        notes.append(
            f"Read {reader.lines:,} lines. asyncio logs holds only in debug mode "
            "(PYTHONASYNCIODEBUG=1), and the probe saves its own in the launch folder."
        )
    missing = _missing(inputs, period) if inputs.folders else []
    if not (reader.lines or any(Spans(inputs).files.values())):
        missing.append("There is nothing to judge: the input is empty, or served no request.")
    return Stalls(places, threshold_s, bool(allowlist), reader.skipped, notes, missing)


def _missing(inputs: Inputs, period: Period) -> list[str]:
    """A stall is saved when it ends, so a death or a standstill may hide the worst one."""
    found = [failure.text for failure in find_failures(Inputs(inputs.folders), period)]
    if (stuck := find_stuck(inputs.folders)) and stuck.time_unix_us <= period.last_us:
        found.append(stuck.describe())
    found += [spot.text for spot in find_blind_spots(inputs.folders) if spot.no_records]
    return found + describe_losses(find_losses(inputs.folders, period))


def _period(stall: Stall) -> Period:
    return Period(stall.time_unix_us, stall.time_unix_us + round(1e6 * stall.seconds))


def _selected(holds: list[Hold], inputs: Inputs, selection: Selection) -> tuple[list[Hold], Period]:
    periods = [_period(hold.stall) for hold in holds if hold.stall]
    if len(periods) < len(holds):
        raise InputError(
            "A log's holds have no date, so --since and --until cannot apply. Give the launch "
            "folder, or cut the log."
        )
    known = [*periods, *filter(None, [Spans(inputs).held(layout.RECORDS)])]
    if not known:
        return [], ALL_TIME
    held = Period(min(p.first_us for p in known), max(p.last_us for p in known))
    window = selection.window(held, held.last_us, inputs.notes)
    return [
        hold
        for hold, (first_us, last_us) in zip(holds, periods, strict=True)
        if window.overlaps(first_us, first_us, last_us - first_us)
    ], window.period


def _with_causes(holds: list[Hold], inputs: Inputs) -> list[Hold]:
    """Only the records around slow forwards are read."""
    slow = [_period(h.stall) for h in holds if h.stall and h.kind == "slow_forward"]
    if not slow:
        return holds
    near = Spans(Inputs(inputs.folders)).keeping(lambda span: any(map(span.overlaps, slow)))
    with open_database() as database:
        return rename_by_cause(holds, load(database, near, may_be_empty=True))
