"""A death, a stuck engine, a held event loop, and what was lost or not recorded, in brief."""

from dataclasses import replace

from vllm_probe.analysis.read.blind_spots import find_blind_spots
from vllm_probe.analysis.read.failures import Failure, unknown_after_us
from vllm_probe.analysis.read.losses import describe_losses
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.stuck import Stuck, find_stuck
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import Finding
from vllm_probe.formats import layout
from vllm_probe.wording import iso_time, time_of_day


def section(recording: Recording) -> Section:
    holds = [stall for stall in recording.stalls if stall.kind == "event_loop"]
    bundles = sum(len(list(folder.glob(layout.BUNDLES))) for folder in recording.inputs.folders)
    found, totals = _stuck(recording), None
    found += map(failure_finding, recording.failures)
    found += [
        Finding("lost_data", text, problem=False) for text in describe_losses(recording.losses)
    ]
    found += [
        Finding("not_recording", spot.text, problem=spot.no_records)
        for spot in find_blind_spots(recording.inputs.folders)
    ]
    if holds:
        longest = max(holds, key=lambda stall: stall.seconds)
        totals = {
            "count": len(holds),
            "total_seconds": round(sum(stall.seconds for stall in holds), 6),
            "max_seconds": longest.seconds,
            "where": longest.where,
        }
    data = {
        "event_loop_stalls": totals,
        "crash_bundles": bundles,
        "failures": [failure.as_json() for failure in recording.failures],
        "unknown_after": iso_time(
            unknown_after_us(recording.inputs.folders, recording.window.period)
        ),
    }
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
