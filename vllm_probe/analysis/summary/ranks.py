"""Each rank's times, and the rank that the others wait for."""

from collections import defaultdict
from statistics import median

from vllm_probe.analysis.read.database import Database, Row
from vllm_probe.analysis.summary.late_rank import late_rank
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.wording import duration, milliseconds, rank_name, whole

_MAX_RANKS_SHOWN = 64
_KEYS = ("run", "dp_rank", "pp_rank", "tp_rank")
_SLOWER_RATIO = 1.25
_MIN_FORWARDS = 20
ADVICE = (
    "Compare that rank's GPU with its peers' in `nvidia-smi` (clock, temperature, other "
    "processes), and its worker's CPU cores. If the lag follows the GPU, replace it or use another "
    "node. No vLLM flag helps."
)


def section(database: Database, gpus: list[Row]) -> Section:
    return describe(_query(database), late_rank(database), gpus)


def describe(rows: list[Row], late: Row, gpus: list[Row]) -> Section:
    data = {"ranks": rows, "late_rank": late["tp_rank"], "late_rank_basis": late["basis"]}
    data["lateness"] = late
    if len(rows) < 2:
        return Section(data)
    found = _findings(rows, late, gpus) or _slower_than_peers(rows)
    peers = any(row["tp_rank"] != rows[0]["tp_rank"] for row in rows)
    return Section(data, found, _table(rows, late), [late["explanation"]] * peers)


def _query(database: Database) -> list[Row]:
    """One row for each process of each run, so that pods and restarts stay apart."""
    return database.rows("""
        SELECT run, dp_rank, pp_rank, tp_rank, min(host) AS host, min(pid) AS pid,
            count(*) AS count, median(forward_ms) AS p50_ms, sum(gc_ms) AS gc_ms
        FROM forwards WHERE kind = 'record' GROUP BY run, dp_rank, pp_rank, tp_rank
        ORDER BY run, dp_rank, pp_rank, tp_rank""")


def _findings(rows: list[Row], late: Row, gpus: list[Row]) -> list[Finding]:
    if late["tp_rank"] is None:
        return []
    text = late["explanation"]
    if len({(r["run"], r["dp_rank"], r["pp_rank"]) for r in rows}) > 1:
        text += (
            f" That is in run {late['run']}, DP rank {late['dp_rank']}, stage {late['pp_rank']}."
        )
    for gpu in gpus:
        if all(gpu[key] == late[key] for key in _KEYS):
            text += f" Its GPU is {gpu['uuid']}."
    return [Finding("late_rank", text, advice=ADVICE)]


def _slower_than_peers(rows: list[Row]) -> list[Finding]:
    """Ranks of one group run the same batches, so their times compare where no wait was timed."""
    groups = defaultdict(list)
    for row in rows:
        if row["count"] >= _MIN_FORWARDS and row["p50_ms"]:
            groups[row["run"], row["dp_rank"], row["pp_rank"]].append(row)
    for group in groups.values():
        slowest, *peers = sorted(group, key=lambda row: -row["p50_ms"])
        # A rank with other steps than its peers may have had other batches.
        peers = [row for row in peers if abs(row["count"] / slowest["count"] - 1) < 0.1]
        if peers and slowest["p50_ms"] >= _SLOWER_RATIO * peers[0]["p50_ms"]:
            usual_ms = median(row["p50_ms"] for row in peers)
            text = (
                f"Rank {rank_name(slowest, rows)} takes {duration(slowest['p50_ms'])} for a "
                f"forward, {slowest['p50_ms'] / usual_ms - 1:.0%} longer than its peers."
            )
            return [Finding("late_rank", text, advice=ADVICE)]
    return []


def _table(rows: list[Row], late: Row) -> Table:
    late_ms = {(r["basis"], *(r[key] for key in _KEYS)): r["late_ms"] for r in late["ranks"]}
    cut = f" (the first {_MAX_RANKS_SHOWN} of {len(rows):,})" * (len(rows) > _MAX_RANKS_SHOWN)
    return Table(
        f"Ranks{cut}",
        ("rank", "forwards", "p50 ms", "GC ms", "waited for, ms", "starts late, ms"),
        [
            (
                rank_name(row, rows),
                whole(row["count"]),
                milliseconds(row["p50_ms"]),
                milliseconds(row["gc_ms"]),
                milliseconds(late_ms.get(("collective_wait", *(row[key] for key in _KEYS)))),
                milliseconds(late_ms.get(("arrival", *(row[key] for key in _KEYS)))),
            )
            for row in rows[:_MAX_RANKS_SHOWN]
        ],
    )
