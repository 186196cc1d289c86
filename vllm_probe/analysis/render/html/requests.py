"""The section on the slowest requests, each with a bar of where its time went."""

from datetime import datetime, timedelta

from vllm_probe.analysis.read.recording import Recording
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.render.html import markup
from vllm_probe.analysis.render.html.time_axis import TimeAxis
from vllm_probe.analysis.summary import Summary
from vllm_probe.analysis.summary.section import Table
from vllm_probe.analysis.why import Request
from vllm_probe.analysis.why.slowest import Slow, slowest_requests
from vllm_probe.ledger.request_parts import SUMS
from vllm_probe.wording import (
    EPOCH,
    counted,
    date_and_time,
    duration,
    iso_time,
    percent,
    time_of_day,
)

_COLOURS = {
    "queued": "purple",
    "prefill": "teal",
    "decode": "blue",
    "other_prefills": "orange",
    "preempted": "pink",
    "stalls": "red",
    "other": "grey",
}
_NONE = "This input has no finished request. Those are saved only in the launch folder."
_PRUNED = "No request of this period is left: rollups keep only their totals."
_NO_STEPS = "Its steps are no longer all saved, so where its time went is not known."


def section(recording: Recording, summary: Summary, x: TimeAxis | None) -> str:
    whole = _period_of_rollups(summary)
    found, among = slowest_requests(recording, whole)
    if not found:
        none = markup.paragraphs(_PRUNED if whole else _NONE)
        return markup.section("requests", "Slowest requests", none)
    about = f"From arrival to the last token, among {counted(among, 'finished request')}"
    about += " whose rows are still saved." if whole else "."
    explained = [slow.explained for slow in found if slow.explained]
    key = "".join(
        f'<span><i style="background: var(--{colour})"></i>{markup.text(SUMS[name])}</span>'
        for name, colour in _COLOURS.items()
        if any(request.parts_ms[name] > 0 for request in explained)
    )
    longest_ms = max(found[0].total_ms, 0.001)
    return markup.section(
        "requests",
        "Slowest requests",
        markup.paragraphs(f"{about} Open one for its figures."),
        key and f'<div class="key">{key}</div>',
        *(_request(slow, longest_ms, x, with_date=bool(whole)) for slow in found),
    )


def _period_of_rollups(summary: Summary) -> Period | None:
    scope = summary.scope.data
    if not (scope.rollups and scope.period):
        return None
    ends = (str(end).replace("Z", "+00:00") for end in (scope.period.start, scope.period.end))
    return Period(*((datetime.fromisoformat(e) - EPOCH) // timedelta(microseconds=1) for e in ends))


def _request(slow: Slow, longest_ms: float, x: TimeAxis | None, with_date: bool) -> str:
    row, request, took = slow.row, slow.explained, duration(slow.total_ms)
    when = date_and_time(row.time_unix_us, seconds=True) if with_date else None
    when = when or time_of_day(row.time_unix_us)
    cause = f"{duration(request.mostly[1])} went to {request.mostly[0]}" if request else ""
    parts = "".join(
        f'<i data-part="{name}" title="{markup.text(SUMS[name])}: {duration(ms)}" '
        f'style="flex: {ms / longest_ms * 1e4:.3f}; background: var(--{_COLOURS[name]})"></i>'
        for name, ms in (request.parts_ms.items() if request else ())
        if ms > 0
    )
    width = f"{slow.total_ms / longest_ms:.2%}"
    return (
        f'<div class="request"><details><summary><b>{took}</b>, from {when}: '
        f"{markup.text(cause or 'its cause is not known')}</summary>{_figures(slow)}</details>"
        f'<div class="track"><span><span class="bar" style="width: {width}">{parts}</span></span>'
        f"{_button(slow, f'the request of {took}', x)}</div></div>"
    )


def _button(slow: Slow, name: str, x: TimeAxis | None) -> str:
    end_us = slow.steady_us + round(1000 * slow.total_ms)
    if x is None or not x.timed or end_us < x.first_us or slow.steady_us > x.last_us:
        return ""
    return (
        f'<button aria-pressed="false" data-name="{name}" data-first="{x.place(slow.steady_us)}" '
        f'data-last="{x.place(end_us)}">Mark on the timelines</button>'
    )


def _figures(slow: Slow) -> str:
    row, request = slow.row, slow.explained
    text = (
        f"It had {counted(row.prompt_tokens, 'token')} of prompt, and got "
        f"{counted(row.output_tokens, 'token')}"
    )
    if request and row.output_tokens and request.first_token_ms is not None:
        text += f", the first after {duration(request.first_token_ms)}"
    if request is None:
        if row.scheduled_us is not None:
            text += f". It was first scheduled after {duration(row.scheduled_us / 1000)}"
        return markup.paragraphs(f"{text}. {_NO_STEPS}")
    evidence = [*(line for cause in request.causes for line in cause.evidence), *request.pauses]
    middle = iso_time(row.time_unix_us + row.end_us // 2)
    more = f"For advice on that moment, run `vllm-probe why` with `--at {middle}`."
    return "".join(
        [
            markup.paragraphs(f"{text}."),
            markup.table(_parts(request)),
            markup.bullets(evidence),
            markup.paragraphs(more),
        ]
    )


def _parts(request: Request) -> Table:
    rows = [
        (SUMS[name], f"{ms:,.1f}", percent(ms / request.total_ms))
        for name, ms in request.parts_ms.items()
        if ms >= 0.05
    ]
    return Table("", ("part", "ms", "share"), rows)
