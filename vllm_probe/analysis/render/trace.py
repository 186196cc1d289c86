"""A recording as Chrome trace JSON, for Perfetto."""

import json
from collections.abc import Iterator
from pathlib import Path

from vllm_probe.analysis.read.columns import METADATA_COLUMNS
from vllm_probe.analysis.read.engine import make_scheduler
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.recording import Recording
from vllm_probe.wording import iso_time

_Event = dict[str, object]
# Perfetto, in a browser tab, gives up on much more than this.
MAX_FORWARDS = 500_000

# A track's name and a slice's name and position already show these.
_SHOWN = ("run", "host", "pid", "dp_rank", "pp_rank", "phase", "clock", "monotonic_us")
_FACTS = (*(name for name in METADATA_COLUMNS if name not in _SHOWN), "forward_ms")
_FORWARDS_TRACK, _STALL_TRACKS = 1, {"event_loop": 2, "gc": 3, "slow_forward": 4}
_COUNTERS = ("running", "waiting", "kv_usage", "preemptions")


def write_trace(recording: Recording, path: Path) -> None:
    """What the trace leaves out goes into the recording's notes."""
    counts = recording.database.row("""
        SELECT count(*) AS total, count(*) FILTER (time_unix_us + forward_ms IS NOT NULL) AS timed,
            min(steady_us) AS origin_us, arg_min(time_unix_us, steady_us) AS origin_unix_us
        FROM timeline""")
    if not counts["timed"]:
        raise InputError(
            "These records have no start times, so they cannot go on a timeline. `summary`, "
            "`report` and `export` work without."
        )
    if counts["timed"] > MAX_FORWARDS:
        raise InputError(
            f"{counts['timed']:,} forwards are more than the {MAX_FORWARDS:,} that a trace can "
            "hold. Narrow it with --since, --until, --phase or --rank."
        )
    stalls = ((recording.steady_us(stall), stall.time_unix_us) for stall in recording.stalls)
    origin_us, unix_us = min([(counts["origin_us"], counts["origin_unix_us"]), *stalls])
    with path.open("w", encoding="ascii") as out:
        about = json.dumps({"origin": iso_time(unix_us), "origin_unix_us": unix_us})
        out.write(f'{{"displayTimeUnit":"ms","otherData":{about},"traceEvents":[')
        for index, event in enumerate(_events(recording, origin_us)):
            out.write(("," if index else "") + "\n" + json.dumps(event, separators=(",", ":")))
        out.write("\n]}\n")
    if untimed := counts["total"] - counts["timed"]:
        recording.notes.append(f"Records without a start time or a length, left out: {untimed:,}.")


def _name(what: str, pid: int, tid: int, name: str) -> _Event:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}


def _events(recording: Recording, origin_us: int) -> Iterator[_Event]:
    # Process ids repeat across hosts and restarts, so the trace has its own.
    tracks: dict[tuple[object, ...], int] = {}
    processes: dict[tuple[object, ...], int] = {}
    rows = recording.database.stream("""
        SELECT *, step_ms(forward_ms, sample_gap_ms) AS length_ms, lead(steady_us) OVER (
                PARTITION BY run, dp_rank, pp_rank, tp_rank ORDER BY steady_us, step) AS next_us
        FROM timeline WHERE time_unix_us + forward_ms IS NOT NULL
        ORDER BY run, dp_rank, pp_rank, tp_rank, steady_us, step""")
    for row in rows:
        key = (row["run"], row["dp_rank"], row["pp_rank"], row["tp_rank"])
        if key not in tracks:
            tracks[key] = processes[row["run"], row["host"], row["pid"]] = len(tracks) + 1
            rank = f"DP{row['dp_rank']} PP{row['pp_rank']} TP{row['tp_rank']}"
            name = " ".join(filter(None, (rank, row["host"], row["run"])))
            yield _name("process_name", tracks[key], _FORWARDS_TRACK, name)
            yield _name("thread_name", tracks[key], _FORWARDS_TRACK, f"rank {row['tp_rank']}")
        facts = {name: row[name] for name in _FACTS if row[name] is not None}
        # A region is a sum over many calls and has no start, so it is an argument and no slice.
        facts["regions"] = {
            name: {key: value for key, value in region.items() if value is not None}
            for name, region in row["regions"].items()
        }
        length_us = round(row["length_ms"] * 1000, 3)
        # With async scheduling the host enters a step while the device is still on the last one,
        # and viewers drop slices that overlap.
        if row["next_us"] is not None and row["next_us"] - row["steady_us"] < length_us:
            length_us, facts["clipped"] = row["next_us"] - row["steady_us"], True
        yield {
            "ph": "X",
            "cat": "forward",
            "name": row["phase"],
            "pid": tracks[key],
            "tid": _FORWARDS_TRACK,
            "ts": row["steady_us"] - origin_us,
            "dur": length_us,
            "args": facts,
        }
    yield from _counter_events(recording, origin_us, tracks)
    yield from _stall_events(recording, origin_us, processes, len(tracks))


def _counter_events(
    recording: Recording, origin_us: int, tracks: dict[tuple[object, ...], int]
) -> Iterator[_Event]:
    """The scheduler's state at each traced forward, above its engine's first rank."""
    make_scheduler(recording)
    engines = {key[:2]: pid for key, pid in reversed(tracks.items())}
    shown: dict[tuple[int, str], object] = {}
    for row in recording.database.stream(f"""
        SELECT run, dp_rank, began_us, {", ".join(_COUNTERS)} FROM all_scheduler JOIN (
            SELECT run, dp_rank, engine_step AS step, min(steady_us) AS began_us FROM timeline
            WHERE time_unix_us + forward_ms IS NOT NULL GROUP BY ALL
        ) USING (run, dp_rank, step) ORDER BY run, dp_rank, began_us, step"""):
        pid, ts = engines[row["run"], row["dp_rank"]], row["began_us"] - origin_us
        for name in _COUNTERS:
            # A counter keeps its value until its next event.
            if shown.get((pid, name)) != row[name]:
                shown[pid, name] = row[name]
                yield {"ph": "C", "name": name, "pid": pid, "ts": ts, "args": {"value": row[name]}}


def _stall_events(
    recording: Recording, origin_us: int, processes: dict[tuple[object, ...], int], last_pid: int
) -> Iterator[_Event]:
    named = set()
    for stall in recording.stalls:
        process = stall.process
        key, tid = (stall.run, process.host, process.pid), _STALL_TRACKS[stall.kind]
        if key not in processes:
            last_pid = processes[key] = last_pid + 1
            yield _name("process_name", last_pid, tid, f"{process.role} {process.host} {stall.run}")
        if (key, tid) not in named:
            named.add((key, tid))
            yield _name("thread_name", processes[key], tid, stall.kind)
        yield {
            "ph": "X",
            "cat": "stall",
            "name": stall.coroutine,
            "pid": processes[key],
            "tid": tid,
            "ts": recording.steady_us(stall) - origin_us,
            "dur": round(stall.seconds * 1e6),
            "args": {"where": stall.where, "stack": stall.stack},
        }
