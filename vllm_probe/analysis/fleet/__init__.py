"""Which replica is slower than its peers on like-shaped work, and why."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from vllm_probe.analysis.fleet.failures import describe_failures, fleet_failures
from vllm_probe.analysis.fleet.ranking import MIN_REPLICAS, OUTLIER_FROM, Standing, rank
from vllm_probe.analysis.fleet.replicas import Replica, find_replicas
from vllm_probe.analysis.fleet.traffic import describe_traffic, measure_traffic, usual_traffic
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
from vllm_probe.analysis.read.recording import Progress
from vllm_probe.analysis.read.selection import Selection
from vllm_probe.wording import counted, iso_time, percent_change

_MAX_NAMED = 3
_UNKNOWN_CAUSE = Cause(
    "unknown",
    "No region, rank, GPU, host or flag stands out.",
    "Run `vllm-probe capture` on it and on a peer, and `compare` the two traces. If every kernel "
    "is slower, move it to another node.",
)


def judge_fleet(
    paths: Sequence[str], selection: Selection, notes: list[str], progress: Progress | None
) -> Row:
    """What `fleet --json` prints. Each group's slowest replica comes first."""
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
        own = _judge_group(members)
        rows += [row | {"group": number} for row in own]
        described = dict(zip(("model", "card", "tp_size", "pp_size"), kind, strict=True))
        judged = sum(row["slowdown_percent"] is not None for row in own)
        groups.append(
            described
            | {"replicas": len(own), "judged": judged, "text": _describe_group(own, judged)}
        )
    if any(replica.launch is None for replica in replicas):
        notes.append(
            "A log has only a sample of the steps, and does not say the card, the flags or how "
            "busy the host was. Logs of unlike cards must be given apart; launch folders say more."
        )
    lost = sum(bool(replica.totals.losses) for replica in replicas)
    sentences = [*describe_failures(failures), _verdict(rows, groups)]
    sentences += [f"{counted(lost, 'replica')} lost some data."] * bool(lost)
    found = {"failures": failures, "replicas": rows, "groups": groups, "notes": notes}
    return {"verdict": " ".join(sentences)} | found


def _judge_group(members: list[Replica]) -> list[Row]:
    standings = rank(members)
    usual = [each.replica for each in standings if each.is_usual]
    traffic = [measure_traffic(each.replica) for each in standings]
    typical = usual_traffic(traffic)
    return [
        _row(each) | _explain(each, usual) | {"traffic": describe_traffic(own, typical)}
        for each, own in zip(standings, traffic, strict=True)
    ]


def _row(standing: Standing) -> Row:
    replica, change = standing.replica, standing.whole
    period, gaps = replica.totals.period, replica.totals.latency()["inter_token"]
    figures = {
        name: percent_change(change.ratio * math.exp(sign * min(change.margin, 20)), 1)
        if change
        else None
        for name, sign in (("slowdown_percent", 0), ("low_percent", -1), ("high_percent", 1))
    }
    return (
        {"name": replica.name}
        | figures
        | {
            "outlier": standing.is_outlier,
            "run": replica.run,
            "dp_rank": replica.dp_rank,
            "host": replica.totals.first_ranks[0].host,
            "period": period
            and {"start": iso_time(period.first_us), "end": iso_time(period.last_us)},
            "forwards": replica.totals.shapes.forwards,
            "matched_forwards": change.new_forwards,
            "inter_token": gaps,
            "lost": [lost.as_json() for lost in replica.totals.losses],
        }
    )


def _explain(standing: Standing, usual: list[Replica]) -> Row:
    if not standing.is_outlier:
        return {"cause": None, "causes": []}
    replica, differing = standing.replica, []
    if replica.launch and (launches := [peer.launch for peer in usual if peer.launch]):
        differing = that_may_matter(
            differences(commonest_values(launches), facts_of(replica.launch))
        )
    peers = [peer.totals for peer in usual]
    causes = find_causes(
        replica.totals, peers, standing.whole, standing.detail, differing, replica.captured
    )
    causes = causes or [_UNKNOWN_CAUSE]
    return {"cause": causes[0].kind, "causes": list(map(asdict, causes))}


def _describe_group(rows: list[Row], judged: int) -> str | None:
    """Why the group can have no outlier, or why some of it was not judged."""
    if len(rows) == 1:
        return "It has no peer of its model, card and layout to be compared with."
    if len(rows) < MIN_REPLICAS:
        return "Two replicas are too few to name an outlier: either could be the odd one."
    if judged < MIN_REPLICAS:
        return "Too few of them have like-shaped work in common to name an outlier."
    if judged < len(rows):
        return (
            f"Not judged, as too little of their work is like their peers': {len(rows) - judged}."
        )
    return None


def _verdict(rows: list[Row], groups: list[Row]) -> str:
    outliers = sorted(
        (row for row in rows if row["outlier"]), key=lambda row: -row["slowdown_percent"]
    )
    if len(outliers) == 1:
        name, slowdown = outliers[0]["name"], outliers[0]["slowdown_percent"]
        return f"{name} is {slowdown:.1f}% slower than its peers on like-shaped work."
    if outliers:
        names = ", ".join(row["name"] for row in outliers[:_MAX_NAMED])
        names += ", and others" * (len(outliers) > _MAX_NAMED)
        return f"{len(outliers)} replicas are slower than their peers on like-shaped work: {names}."
    judged = sum(group["judged"] for group in groups if group["judged"] >= MIN_REPLICAS)
    if not judged:
        return (
            groups[0]["text"]
            if len(groups) == 1 and len(rows) > 1
            else (f"No outlier can be named: that needs {MIN_REPLICAS} replicas of one kind.")
        )
    text = f"No outlier among {counted(judged, 'replica')}"
    if any(
        groups[row["group"]]["judged"] >= MIN_REPLICAS
        and (row["slowdown_percent"] or 0) >= 100 * OUTLIER_FROM
        for row in rows
    ):
        return f"{text}, though they differ: none stands clear of the rest and of its own margin."
    return f"{text}: none is {OUTLIER_FROM:.0%} slower than its peers on like-shaped work."
