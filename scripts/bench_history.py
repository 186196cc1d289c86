"""`summary` and `compare` on a full default directory, and `fleet` on 10 and 100 replicas.

The directory is that of a made-up TP=8 server at 150 steps a second, after 14 days. Ten minutes
of its rows are repeated at later times, and the probe's own code rolls them up, merges and prunes.
It needs 1.3 GB in the temporary directory. Run it from the repository's root.
"""

import argparse
import gzip
import json
import os
import tempfile
import time
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from statistics import fmean, median

import msgspec

from scripts.bench_analysis import SUMMARY, run
from tests.unit.analysis.replica_model import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    ROLLERS,
    Replica,
    bursts,
    encode,
)
from vllm_probe.agent.folder import full_file_bytes
from vllm_probe.agent.retention import Retention
from vllm_probe.formats import layout
from vllm_probe.formats.rollup import HOUR_S, encode_line
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.rollups.merging import coarsen

CAP_BYTES = 1024 * 10**6
STRETCH_US, STRETCH_STEPS = 10 * MINUTE_US, 10 * 60 * 150
STRETCHES_AN_HOUR = HOUR_US // STRETCH_US


def shifted(rollup, stretches):
    by = STRETCH_STEPS if rollup.series in (layout.RECORDS, layout.SCHEDULER) else STRETCH_US
    moved = {name: getattr(rollup, name) + stretches * by for name in ("after", "last")}
    moved |= {n: getattr(rollup, n) + stretches * STRETCH_US for n in ("first_us", "last_us")}
    return msgspec.structs.replace(rollup, **moved)


def shift_rows(series, rows, stretches):
    for row in rows:
        facts = row[0] if series == layout.RECORDS else row
        facts.time_unix_us += stretches * STRETCH_US
        facts.monotonic_us += stretches * STRETCH_US
        if series in (layout.RECORDS, layout.SCHEDULER):
            facts.step += stretches * STRETCH_STEPS
        if series == layout.RECORDS:
            facts.engine_step = row[1].forward_index = facts.step


class Files:
    """One process's files of a series, each dated as its last line is."""

    def __init__(self, folder, series, pid):
        self.path = layout.process_file(folder, series, "pod-0", pid, ".jsonl")
        self.series, self.lines, self.size, self.number = series, [], 0, 0

    def add(self, line, at_us):
        self.lines.append(line)
        self.size += len(line)
        if self.size >= full_file_bytes(self.series, CAP_BYTES):
            self.number += 1
            self.close(at_us, self.path.with_suffix(f".{self.number:06d}.jsonl"))

    def close(self, at_us, path=None):
        data = b"".join(self.lines)
        if path and self.series != layout.ROLLUPS:
            path, data = Path(f"{path}.gz"), gzip.compress(data, compresslevel=1)
        (path or self.path).write_bytes(data)
        os.utime(path or self.path, (at_us / 1e6,) * 2)
        self.lines, self.size = [], 0


def write_full_directory(directory):
    end_us = time.time_ns() // 1000 // HOUR_US * HOUR_US
    first_us, count = end_us - 14 * DAY_US, 14 * DAY_US // STRETCH_US
    replica, rows = Replica(ranks=8, detail_every=128), defaultdict(list)
    times_us = [first_us + n * STRETCH_US // STRETCH_STEPS for n in range(STRETCH_STEPS)]
    for series, pid, row in replica.rows(times_us):
        rows[series, pid].append(row)
    folder, minutes = replica.write_launch(directory), defaultdict(list)
    for (series, pid), own in rows.items():
        if series == layout.SCHEDULER:
            ledger = Ledger(lambda step: None)
            ledger.add_steps(own)
            own = ledger.settle()
        roller = ROLLERS[series](minutes[pid].append, pid, ROLLERS[series].position(own[0]) - 1)
        roller.add(own)
        roller.flush()
    for pid, own in minutes.items():
        # Each series must go on where the stretch before it ended.
        for _, same in groupby(own, lambda rollup: rollup.series):
            first, *_, last = same
            first.after = shifted(last, -1).last
        write_rollups(Files(folder, layout.ROLLUPS, pid), own, count, end_us)
    for (series, pid), own in rows.items():
        files, stretches = Files(folder, series, pid), 16
        shift_rows(series, own, count - stretches - 1)
        for _ in range(stretches):
            shift_rows(series, own, 1)
            for row in own:
                facts = row[0] if series == layout.RECORDS else row
                files.add(encode(series, row), facts.time_unix_us)
        files.close(end_us)
    # Twice, as the first pass also merges minutes that a server would have merged long before.
    retention = Retention(directory, CAP_BYTES * 7 // 8)
    retention.prune(folder)
    started = time.process_time()
    retention.prune(folder)
    print(f"One pass of pruning takes {time.process_time() - started:.2f} CPU s")
    return count * STRETCH_STEPS * 8


def write_rollups(files, stretch, count, end_us):
    """Hours up to five hours ago, and then minutes; all but the last, as while a server runs."""
    hour = [shifted(rollup, n) for n in range(STRETCHES_AN_HOUR) for rollup in stretch]
    hour, minutes_from = list(coarsen(hour, HOUR_S)), count - 5 * STRETCHES_AN_HOUR
    rollups = [shifted(r, n) for n in range(0, minutes_from, STRETCHES_AN_HOUR) for r in hour]
    rollups += [shifted(r, n) for n in range(minutes_from, count) for r in stretch]
    for rollup in sorted(rollups, key=lambda rollup: rollup.first_us):
        if rollup.first_us < end_us - MINUTE_US:
            files.add(encode_line(rollup), rollup.last_us)
    files.close(end_us)


def loop_over(paths):
    """The records, and the seconds in json.loads alone: unpacking them is not counted."""
    count, seconds = 0, 0.0
    for path in paths:
        data = path.read_bytes()
        lines = (gzip.decompress(data) if path.suffix == ".gz" else data).decode().splitlines()
        started = time.perf_counter()
        for line in lines:
            json.loads(line)
        count, seconds = count + len(lines), seconds + time.perf_counter() - started
    return count, seconds


def measure(rounds, *arguments):
    runs = [run(SUMMARY, *arguments, "--json") for _ in range(rounds)]
    seconds, peak_mb = median(r.seconds for r, _ in runs), max(r.peak_mb for r, _ in runs)
    return seconds, peak_mb, json.loads(runs[0][1])


def bench_directory(directory, rounds):
    # In a process of its own, whose memory the commands do not inherit.
    if not (pid := os.fork()):
        if not directory.exists():
            print(f"{write_full_directory(directory):,} forwards in 14 days", flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
    (folder,) = layout.launch_folders(directory)
    total, kept = (sum(p.stat().st_size for p in folder.glob(f)) for f in ("*", "rollups-*"))
    commands = {
        "summary": ["summary", directory],
        "compare, two days": [
            "compare",
            directory,
            "--base-since=8d",
            "--base-until=7d",
            "--since=1d",
        ],
        "compare, all with all": ["compare", directory, directory],
    }
    # The machine's speed drifts, so each round has a part of the loop and one run of each command.
    paths, loops, runs = layout.series_files(folder, layout.RECORDS), [], defaultdict(list)
    for number in range(rounds):
        loops.append(loop_over(paths[number::rounds]))
        for name, arguments in commands.items():
            runs[name].append(measure(1, *arguments))
    count, loop_s = map(sum, zip(*loops, strict=True))
    print(f"{total / 1e6:.0f} MB, of which rollups {kept / 1e6:.0f} MB; {count:,} raw records")
    print(f"json.loads loop: {loop_s:.1f} s")
    for name, own in runs.items():
        seconds, result = fmean(each[0] for each in own), own[0][2]
        print(
            f"{name}: {seconds:.2f} s, {max(each[1] for each in own):.0f} MB, "
            f"{loop_s / seconds:.1f} times as fast; "
            f"{result.get('new', result)['records']:,} forwards counted"
        )


def bench_fleet(directory, rounds):
    """Each replica has an hour of minutes, with 200 steps in each."""
    pods = [directory / f"pod-{number}" for number in range(100)]
    for pod in (pod for pod in pods if not pod.exists()):
        Replica(pod.name, detail_every=16).write(pod, bursts(0, HOUR_US, MINUTE_US, 200))
    ten, hundred = (measure(rounds, "fleet", *pods[:count])[0] for count in (10, 100))
    print(f"fleet: {ten:.2f} s on 10, {hundred:.2f} s on 100: {hundred / ten:.1f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="keep the inputs here, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directory = options.keep or Path(scratch)
        bench_directory(directory / "server", options.rounds)
        bench_fleet(directory / "fleet", options.rounds)


if __name__ == "__main__":
    main()
