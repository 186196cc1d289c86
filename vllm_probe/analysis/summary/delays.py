"""The requests' time by cause, and the causes that are worth a finding."""

from dataclasses import replace

from msgspec import Struct

from vllm_probe.analysis.read.reader import Reader, findings_of
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes import CAUSES, FEATURES, describe
from vllm_probe.causes.finding import Finding
from vllm_probe.ledger import parts
from vllm_probe.wording import duration, percent


class Delays(Struct):
    """`ordinary_s` and the costs add up to `request_s`. What the input cannot show is None."""

    request_s: float
    ordinary_s: float
    cost_s: dict[str, float | None]


class DelaysData(Struct):
    delays: Delays | None


def section(reader: Reader) -> Section[DelaysData]:
    totals, found = reader.totals, findings_of(reader)
    if totals.held_loop.waits and all(each.kind != "stalls" for each in found):
        held = describe(CAUSES["stalls"], totals, reader.flags, reader.write_time)
        found.append(replace(held, problem=False, evidence=(), advice=None))
    if paused_us := totals[parts.PAUSED].us:
        text = f"Requests spent {duration(paused_us / 1000)} in an engine that was told to pause."
        found.append(Finding("paused", text, problem=False))
    for kind, cause in CAUSES.items():
        note = cause.note and cause.note(totals, reader.flags)
        if note and all(each.kind != kind for each in found):
            found.append(Finding(kind, note, problem=False))
    if not totals.request_us:
        return Section(DelaysData(None), found)
    costs_us = {kind: totals.of(kind).us for kind, cause in CAUSES.items() if not cause.test}
    unseen = FEATURES.difference(reader.flags.sees)
    delays = Delays(
        round(totals.request_us / 1e6, 6),
        round(totals.of("ordinary").us / 1e6, 6),
        {
            k: round(us / 1e6, 6) if us or k not in totals.unseen | unseen else None
            for k, us in costs_us.items()
        },
    )
    return Section(DelaysData(delays), found, _table(delays))


def _table(delays: Delays) -> Table:
    named = {CAUSES[kind].name: seconds for kind, seconds in delays.cost_s.items() if seconds}
    rows = sorted({"ordinary work": delays.ordinary_s, **named}.items(), key=lambda row: -row[1])
    return Table(
        "Where the requests' time went",
        ("spent on", "s", "share"),
        [(name, f"{seconds:,.2f}", percent(seconds / delays.request_s)) for name, seconds in rows],
    )
