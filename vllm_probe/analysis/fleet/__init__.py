"""Which replica is slower than its peers on batches of the same size, and why."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_probe.analysis.fleet.failures import FailedReplica, describe_failures, fleet_failures
from vllm_probe.analysis.fleet.ranking import MIN_REPLICAS, OUTLIER_FROM, Standing, rank
from vllm_probe.analysis.fleet.replicas import Replica, find_replicas
from vllm_probe.analysis.fleet.traffic import describe_traffic, measure_traffic, usual_traffic
from vllm_probe.analysis.history.baseline import WITHOUT_SUMS, percent_range
from vllm_probe.analysis.history.causes import Cause, find_causes
from vllm_probe.analysis.read.database import Row
from vllm_probe.analysis.read.differences import (
    commonest_values,
    differences,
    facts_of,
    that_may_matter,
)
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.history import History
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.reader import findings_of
from vllm_probe.analysis.read.recording import Progress
from vllm_probe.analysis.read.rollup_reader import RollupReader
from vllm_probe.analysis.read.selection import ALL_TIME, Selection
from vllm_probe.analysis.summary.latency import Waits
from vllm_probe.analysis.summary.targets import Met, measure, with_targets
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.slo import Slo
from vllm_probe.wording import counted, iso_time

_MAX_NAMED = 3
_ALIKE = "on batches of the same size"
_UNKNOWN_CAUSE = Cause(
    "unknown",
    "No region, rank, GPU, host or flag stands out.",
    "Run `vllm-probe capture` on it and on a peer, and `compare` the two traces. If every kernel "
    "is slower, move it to another node.",
)


@dataclass(frozen=True)
class Judged:
    name: str
    # None if too little of its work is like its peers'.
    slowdown_percent: float | None
    low_percent: float | None
    high_percent: float | None
    outlier: bool
    run: str
    dp_rank: int
    host: str
    period: dict[str, str | None] | None
    forwards: int
    matched_forwards: int
    inter_token: Waits | None
    lost: list[Row]
    cause: str | None
    causes: list[Cause]
    traffic: dict[str, str]
    group: int
    # What costs its requests most, as in `summary`.
    finding: Finding | None
    slo: Met | None


@dataclass(frozen=True)
class Peers:
    """Replicas that can be compared."""

    model: str | None
    card: str | None
    tp_size: int
    pp_size: int
    replicas: int
    judged: int
    text: str | None


@dataclass(frozen=True)
class Fleet:
    """Its fields are the keys of `fleet --json`. Each group's slowest replica comes first."""

    verdict: str
    failures: list[FailedReplica]
    replicas: list[Judged]
    groups: list[Peers]
    notes: list[str]


def judge_fleet(
    paths: Sequence[str],
    selection: Selection,
    notes: list[str],
    progress: Progress | None,
    slo: Slo | None = None,
) -> Fleet:
    """Without `slo`, each replica is judged by the targets that it was started with."""
    history = History(paths)
    replicas, period = find_replicas(history, selection, notes, progress)
    failures = fleet_failures(history, period)
    if not replicas:
        given = f" in {selection.describe()}" if selection.has_times else ""
        none = f"No replica has a record{given}."
        raise InputError(" ".join([*describe_failures(failures), none, *notes]))
    by_kind = defaultdict(list)
    for replica in replicas:
        kind = replica.model, replica.card, *replica.layout
        by_kind[kind].append(replica)
    groups, rows = [], []
    for number, (kind, members) in enumerate(
        sorted(by_kind.items(), key=lambda g: (-len(g[1]), str(g[0])))
    ):
        rows += (own := _judge_group(members, number, slo))
        judged = sum(row.slowdown_percent is not None for row in own)
        groups.append(Peers(*kind, len(own), judged, _describe_group(len(own), judged)))
    if not all(replica.totals.groups.have_sums for replica in replicas):
        notes.append(WITHOUT_SUMS)
    if any(replica.launch is None for replica in replicas):
        notes.append(
            "A log has only a sample of the steps, and does not say the card, the flags or how "
            "busy the host was. Logs of unlike cards must be given apart; launch folders say more."
        )
    lost = sum(bool(replica.totals.losses) for replica in replicas)
    sentences = [*describe_failures(failures), *_with_findings(_verdict(rows, groups), rows)]
    if with_requests := [row.slo for row in rows if row.slo and row.slo.requests]:
        meeting = sum(not met.are_missed for met in with_requests)
        sentences.append(f"Replicas that meet their targets: {meeting} of {len(with_requests)}.")
    sentences += [f"{counted(lost, 'replica')} lost some data."] * bool(lost)
    return Fleet(" ".join(sentences), failures, rows, groups, notes)


def _judge_group(members: list[Replica], number: int, slo: Slo | None) -> list[Judged]:
    standings = rank(members)
    usual = [each.replica for each in standings if each.is_usual]
    traffic = [measure_traffic(each.replica) for each in standings]
    typical = usual_traffic(traffic)
    return [
        _row(each, _explain(each, usual), describe_traffic(own, typical), number, slo)
        for each, own in zip(standings, traffic, strict=True)
    ]


def _row(
    standing: Standing, causes: list[Cause], traffic: dict[str, str], group: int, slo: Slo | None
) -> Judged:
    replica, change = standing.replica, standing.whole
    totals, period = replica.totals, replica.totals.period
    percent, low, high = percent_range(change.ratio, change.margin) if change else [None] * 3
    reader = RollupReader(totals.rollups, replica.flags)
    slo = slo or replica.flags.targets
    met = measure(
        Inputs(list(replica.folders)),
        period or ALL_TIME,
        slo,
        reader.totals if slo == replica.flags.targets else None,
        period.first_us if period else None,
        (replica.run, replica.dp_rank),
    )
    found = with_targets(findings_of(reader), met)
    return Judged(
        replica.name,
        percent,
        low,
        high,
        outlier=standing.is_outlier,
        run=replica.run,
        dp_rank=replica.dp_rank,
        host=totals.first_ranks[0].host,
        period=period and {"start": iso_time(period.first_us), "end": iso_time(period.last_us)},
        forwards=totals.groups.forwards,
        matched_forwards=change.new_forwards,
        inter_token=totals.latency().inter_token,
        lost=[lost.as_json() for lost in totals.losses],
        cause=causes[0].kind if causes else None,
        causes=causes,
        traffic=traffic,
        group=group,
        finding=next((each for each in found if each.problem), None),
        slo=met,
    )


def _explain(standing: Standing, usual: list[Replica]) -> list[Cause]:
    if not standing.is_outlier:
        return []
    replica, differing = standing.replica, []
    if replica.launch and (launches := [peer.launch for peer in usual if peer.launch]):
        differing = that_may_matter(
            differences(commonest_values(launches), facts_of(replica.launch))
        )
    peers = [peer.totals for peer in usual]
    causes = find_causes(
        replica.totals, peers, standing.whole, standing.detail, differing, replica.captured
    )
    return causes or [_UNKNOWN_CAUSE]


def _describe_group(replicas: int, judged: int) -> str | None:
    """Why the group can have no outlier, or why some of it was not judged."""
    if replicas == 1:
        return "It has no peer of its model, card and layout to be compared with."
    if replicas < MIN_REPLICAS:
        return "Two replicas are too few to name an outlier: either could be the odd one."
    if judged < MIN_REPLICAS:
        return "Too few of them have batches of the same size to name an outlier."
    if judged < replicas:
        return f"Not judged, as too little of their work is like their peers': {replicas - judged}."
    return None


def _with_findings(verdict: str, rows: list[Judged]) -> list[str]:
    """A replica can be as fast as its peers on each batch, and its requests still wait."""
    found = [(row.finding, row) for row in rows if row.finding and not row.outlier]
    if not found:
        return [verdict]
    worst = max(found, key=lambda pair: pair[0].cost_s or 0)[0]
    alike = [row for finding, row in found if finding.kind == worst.kind]
    where = alike[0].name if len(alike) == 1 else f"{len(alike)} of {len(rows)} replicas"
    sentence = f"On {where}: {worst.headline}"
    # An outlier comes first, and so does its absence where more traffic explains the waits.
    is_first = not any(row.outlier for row in rows) and not all(row.traffic for row in alike)
    return [sentence, verdict] if is_first else [verdict, sentence]


def _verdict(rows: list[Judged], groups: list[Peers]) -> str:
    outliers = sorted((r for r in rows if r.outlier), key=lambda row: -(row.slowdown_percent or 0))
    if len(outliers) == 1:
        name, slowdown = outliers[0].name, outliers[0].slowdown_percent
        return f"{name} is {slowdown:.1f}% slower than its peers {_ALIKE}."
    if outliers:
        names = ", ".join(row.name for row in outliers[:_MAX_NAMED])
        names += ", and others" * (len(outliers) > _MAX_NAMED)
        return f"{len(outliers)} replicas are slower than their peers {_ALIKE}: {names}."
    judged = sum(group.judged for group in groups if group.judged >= MIN_REPLICAS)
    if not judged:
        why = len(groups) == 1 and len(rows) > 1 and groups[0].text
        return why or f"No outlier can be named: that needs {MIN_REPLICAS} replicas of one kind."
    text = f"No outlier among {counted(judged, 'replica')}"
    if any(
        groups[row.group].judged >= MIN_REPLICAS
        and (row.slowdown_percent or 0) >= 100 * OUTLIER_FROM
        for row in rows
    ):
        return f"{text}, though they differ: none stands clear of the rest and of its own margin."
    return f"{text}: none is {OUTLIER_FROM:.0%} slower than its peers {_ALIKE}."
