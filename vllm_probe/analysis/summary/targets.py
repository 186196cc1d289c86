"""The share of requests that met the latency targets, and what that means for the advice."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from msgspec import Struct

from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.rows import MAX_REQUESTS, read_requests
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.simulate.advice import SCHEDULING
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes import CAUSES
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.slo import ENOUGH_REQUESTS, MET_SHARE, Slo
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger.finished import ORDINARY, UNKNOWN, by_request, meets
from vllm_probe.wording import counted, listed, percent, percent_below, whole

# A period's first forward may be for a request that arrived before it.
_BEGINS_WITHIN_US = 60_000_000
_NAMES = {kind: cause.name for kind, cause in CAUSES.items()} | {
    ORDINARY: "ordinary work",
    UNKNOWN: "what this input does not show",
}
_NAMED = 3
# A request that ended in a period is looked for among those that arrived so long before.
_LONGEST_US = 600_000_000


class Met(Struct):
    # In ms.
    targets: dict[str, float]
    requests: int
    met_share: float | None
    # The requests that missed, most first. None where only their own rows are read.
    missed_by_cause: dict[str, int] | None = None
    # False if the period's earlier requests were pruned, or were too many to read.
    whole: bool = True

    @classmethod
    def of_totals(cls, slo: Slo, totals: Totals) -> "Met":
        """The ledger must have judged them by these targets."""
        requests = totals.met + sum(totals.missed.values())
        share = round(totals.met / requests, 6) if requests > 0 else None
        return cls(slo.given, requests, share, dict(Counter(totals.missed).most_common()))

    @classmethod
    def of_rows(cls, slo: Slo, rows: Iterable[RequestRow]) -> "Met":
        judged = [met for own in by_request(rows) if (met := meets(own, slo)) is not None]
        return cls(slo.given, len(judged), round(sum(judged) / len(judged), 6) if judged else None)

    @property
    def are_met(self) -> bool:
        return self.whole and (self.met_share or 0) >= MET_SHARE

    @property
    def are_missed(self) -> bool:
        return self.met_share is not None and self.met_share < MET_SHARE

    @property
    def text(self) -> str:
        slo = Slo(**self.targets)
        if self.met_share is None:
            return f"The targets ({slo}) cannot be judged, as this input has no finished request."
        requests = "the last " * (not self.whole) + counted(self.requests, "request")
        text = f"{percent_below(self.met_share)} of {requests} met the targets ({slo})."
        causes = [(_NAMES.get(kind, kind), n) for kind, n in (self.missed_by_cause or {}).items()]
        if causes[_NAMED:]:
            causes[_NAMED - 1 :] = [("other causes", sum(n for _, n in causes[_NAMED - 1 :]))]
        named = [f"{name} ({count:,})" for name, count in causes]
        return text + (f" The rest missed because of {listed(named)}." if named else "")


class Targets(Struct):
    slo: Met | None = None


def measure(
    inputs: Inputs,
    period: Period,
    slo: Slo | None,
    totals: Totals | None,
    began_us: int | None = None,
    engine: tuple[str, int] | None = None,
) -> Met | None:
    """`totals` are the period's, if the ledger judged them by these targets.

    Otherwise the requests' rows are read: all, or those of one `engine`, given as its run and DP
    rank. They may have been pruned since `began_us`, the period's first forward.
    """
    if slo is None:
        return None
    if totals and (met := Met.of_totals(slo, totals)).requests:
        return met
    rows = read_requests(inputs, period._replace(first_us=max(0, period.first_us - _LONGEST_US)))
    own = (row for row in rows if engine in (None, (row.run, row.dp_rank)))
    met = Met.of_rows(slo, (r for r in own if r.time_unix_us + r.end_us >= period.first_us))
    late_us = rows[0].time_unix_us - began_us if rows and began_us else 0
    met.whole = len(rows) < MAX_REQUESTS and late_us <= _BEGINS_WITHIN_US
    return met


def section(met: Met | None) -> Section[Targets]:
    if met is None:
        return Section(Targets())
    lines = [met.text]
    if met.are_missed and met.missed_by_cause is None:
        lines.append(
            "To see why the rest missed, give a short period with --since, or serve with these "
            "targets in BI100_PROFILE_SLO."
        )
    rows = [
        (_NAMES.get(kind, kind), whole(count), percent(count / met.requests))
        for kind, count in (met.missed_by_cause or {}).items()
    ]
    table = Table("Requests that missed the targets", ("because of", "requests", "of all"), rows)
    return Section(Targets(met), table=table if rows else None, lines=lines)


def with_targets(findings: Iterable[Finding], met: Met | None) -> list[Finding]:
    """A server that meets its targets needs no restart, and one that misses them is not healthy."""
    found = list(findings)
    if met and met.are_met:
        return list(map(_without_restart, found))
    # A missed target is a problem of its own only where nothing explains it.
    if met and met.are_missed and not any(finding.problem for finding in found):
        advice = "Run `vllm-probe plan` for the flags or the replicas that would meet them."
        headline = f"Under {MET_SHARE:.0%} of the requests meet the targets."
        if met.requests < ENOUGH_REQUESTS:
            headline = "Some requests missed the targets, but there were too few to judge by."
            advice = "Run `vllm-probe summary` on a longer period before you change anything."
        found.append(Finding("slo", met.text, advice=advice, headline=headline))
    return found


def _without_restart(finding: Finding) -> Finding:
    if finding.changes or finding.kind in SCHEDULING:
        return replace(finding, problem=False, advice=None, changes=())
    return finding
