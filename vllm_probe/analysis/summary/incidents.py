"""A death, a stuck engine, a held event loop, and what was lost or not recorded, in brief."""

from dataclasses import replace

from msgspec import Struct

from vllm_probe.analysis.read.blind_spots import find_blind_spots
from vllm_probe.analysis.read.failures import Failure, unknown_after_us
from vllm_probe.analysis.read.losses import describe_losses
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.stuck import Stuck, find_stuck
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import Finding
from vllm_probe.formats import layout
from vllm_probe.wording import iso_time, time_of_day


class HeldLoop(Struct):
    count: int
    total_seconds: float
    max_seconds: float
    where: str


class Incidents(Struct):
    event_loop_stalls: HeldLoop | None
    crash_bundles: int
    failures: list[dict[str, object]]
    # Where the input ends, if it has no mark of a stop.
    unknown_after: str | None


def section(recording: Recording) -> Section[Incidents]:
    folders, held = recording.inputs.folders, None
    found = [*_stuck(recording), *map(failure_finding, recording.failures)]
    found += [Finding("lost_data", text, False) for text in describe_losses(recording.losses)]
    found += [Finding("not_recording", s.text, s.no_records) for s in find_blind_spots(folders)]
    if stalls := [stall for stall in recording.stalls if stall.kind == "event_loop"]:
        longest = max(stalls, key=lambda stall: stall.seconds)
        total_s = round(sum(stall.seconds for stall in stalls), 6)
        held = HeldLoop(len(stalls), total_s, longest.seconds, longest.where)
    data = Incidents(
        held,
        sum(len(list(folder.glob(layout.BUNDLES))) for folder in folders),
        [failure.as_json() for failure in recording.failures],
        iso_time(unknown_after_us(folders, recording.window.period)),
    )
    return Section(data, found)


def failure_finding(failure: Failure) -> Finding:
    return Finding(
        "restarted" if failure.restarted else "crash", failure.text, advice=failure.advice
    )


def _stuck(recording: Recording) -> list[Finding]:
    found = find_stuck(recording.inputs.folders)
    if found is None or not recording.window.overlaps(found.time_unix_us, found.time_unix_us):
        return []
    evidence = [f"That was so at {time_of_day(found.time_unix_us)}, when the launch last wrote."]
    return [replace(stuck_finding(found), evidence=evidence)]


def stuck_finding(stuck: Stuck) -> Finding:
    advice = (
        "Run `vllm-probe explain` for the stacks, once the hang has been reported, and then "
        "restart the server. The price: the requests in flight."
    )
    if stuck.suspended:
        advice = (
            f"Resume it with `kill -CONT {stuck.suspended.process.pid}` on its host, or detach the "
            "debugger that holds it. A restart also ends this, and loses the requests in flight."
        )
    return Finding("stuck", stuck.describe(), advice=advice)
