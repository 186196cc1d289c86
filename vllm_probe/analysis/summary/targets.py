"""The share of requests that met the latency targets, and what that means for the advice."""

from dataclasses import replace
from statistics import fmean

from msgspec import Struct

from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.rows import MAX_REQUESTS, read_requests
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.simulate.advice import SCHEDULING
from vllm_probe.analysis.simulate.recorded import served
from vllm_probe.analysis.summary.section import Section
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.slo import MET_SHARE, Slo
from vllm_probe.wording import counted, iso_time, percent_below

# A period's first forward may be for a request that arrived before it.
_BEGINS_WITHIN_US = 60_000_000


class Met(Struct):
    # In ms.
    targets: dict[str, float]
    requests: int
    met_share: float | None
    # False if the period's earlier requests were pruned, or were too many to read.
    whole: bool = True


class Targets(Struct):
    slo: Met | None = None

    @property
    def are_met(self) -> bool:
        return bool(self.slo and self.slo.whole and (self.slo.met_share or 0) >= MET_SHARE)


def section(
    inputs: Inputs, period: Period, slo: Slo | None, began_us: int | None
) -> Section[Targets]:
    """`began_us` is the period's first forward, if rollups answer for it."""
    if slo is None:
        return Section(Targets())
    rows = read_requests(inputs, period)
    if not rows:
        text = f"The targets ({slo}) cannot be judged, as this input has no finished request."
        return Section(Targets(Met(slo.given, 0, None)), lines=[text])
    # A client that gave up before its first token got nothing in time.
    met: dict[object, bool] = {}
    for row in rows:
        # A request meets them if all its samples or inputs do.
        key = row.run, row.dp_rank, row.id, row.monotonic_us
        met[key] = met.get(key, True) and row.first_token_us is not None and served(row).meets(slo)
    share = fmean(met.values())
    first_us = rows[0].time_unix_us
    whole = len(rows) < MAX_REQUESTS and first_us - (began_us or first_us) <= _BEGINS_WITHIN_US
    data = Targets(Met(slo.given, len(met), round(share, 6), whole))
    text = f"{percent_below(share)} of {counted(len(met), 'request')} met the targets ({slo})."
    if not whole:
        text += f" Those are the ones from {iso_time(first_us)} on."
    if share >= MET_SHARE:
        return Section(data, lines=[text])
    advice = "Run `vllm-probe plan` for the flags or the replicas that would meet them."
    headline = f"Under {MET_SHARE:.0%} of the requests meet the targets."
    return Section(data, [Finding("slo", text, advice=advice, headline=headline)], lines=[text])


def without_restart(finding: Finding) -> Finding:
    """For a server that meets its targets, what only a restart would cure is a plain fact."""
    if finding.changes or finding.kind in SCHEDULING:
        return replace(finding, problem=False, advice=None, changes=())
    return finding
