#!/usr/bin/env python3
"""How long `vllm-probe why` takes on a full default directory, against a one-minute run.

The tests' simulated engine serves for one minute, and then for twenty. The longer run is cut into
packed files as the probe would. Copies of those, each with its first line moved to its own time
and with other ids in its index, then fill the directory on both sides. That needs 1.1 GB in TMPDIR.
"""

import gzip
import json
import random
import sys
import tempfile
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.bench_analysis import SUMMARY, run
from tests.unit.analysis.engine_model import simulate
from tests.unit.analysis.workload import START_US
from vllm_probe.formats import layout
from vllm_probe.formats.request_index import RequestIndex
from vllm_probe.settings import VARIABLES
from vllm_probe.wording import iso_time

FILE_BYTES = 8_000_000
FULL_BYTES = 1_000_000 * VARIABLES["BI100_PROFILE_MAX_MB"].default
A_MINUTE = 720
MINUTES, ROUNDS = 20, 7


def moved(line, by_us):
    row = json.loads(line)
    times = row.get("metadata", row)
    for key in ("time_unix_us", "monotonic_us"):
        times[key] += by_us
    return json.dumps(row).encode() + b"\n"


def indexed(packed, lines):
    index = RequestIndex.for_file_of(FILE_BYTES)
    index.add(lines)
    return index.put_into(packed)


def other_ids(head, rows):
    at_us = json.loads(head)["monotonic_us"]
    ids = (random.getrandbits(64) for _ in range(rows))
    return "".join(f'{{"id":"{each:016x}","monotonic_us":{at_us}}}\n' for each in ids).encode()


def fill(folder):
    """Returns the number of files."""
    parts = defaultdict(list)
    for path in folder.glob("*.jsonl"):
        with path.open("rb") as file:
            while lines := file.readlines(FILE_BYTES):
                parts[path.stem].append((lines, gzip.compress(b"".join(lines[1:]), 1)))
        path.unlink()
    copies = int(FULL_BYTES // sum(len(packed) for own in parts.values() for _, packed in own))
    for stem, own in parts.items():
        numbers = count(1)
        for copy in range(-copies // 2, copies // 2):
            for lines, rest in own:
                # A minute's rest lies between the copies.
                head = moved(lines[0], copy * (MINUTES + 1) * 60_000_000)
                packed = gzip.compress(head, 1) + rest
                if stem.startswith(layout.REQUESTS):
                    ids = other_ids(head, len(lines)) if copy else b"".join(lines)
                    packed = indexed(packed, ids)
                (folder / f"{stem}.{next(numbers):06d}.jsonl.gz").write_bytes(packed)
    return len(list(folder.iterdir()))


def ask(served, option):
    request = served.requests[len(served.requests) // 2]
    value = request.id if option == "--request" else iso_time(START_US + request.arrival_us + 1000)
    measured, output = run(SUMMARY, "why", served.folder, option, value, "--json")
    found = json.loads(output)["requests"]
    if not any(each["total_ms"] == request.total_ms for each in found) or any(
        each["parts_ms"]["other"] > 0.1 * each["total_ms"] for each in found
    ):
        raise SystemExit(f"why {option} did not explain the request")
    return measured.seconds


def main():
    with tempfile.TemporaryDirectory() as directory:
        short = simulate(Path(directory, "short"), requests=A_MINUTE)
        full = simulate(Path(directory, "full"), requests=MINUTES * A_MINUTE)
        files = fill(full.folder)
        size_mb = sum(path.stat().st_size for path in full.folder.iterdir()) / 1e6
        print(f"The full directory has {size_mb:,.0f} MB in {files:,} files")
        for option in ("--request", "--at"):
            rounds = [(ask(short, option), ask(full, option)) for _ in range(ROUNDS)]
            short_s, full_s = map(median, zip(*rounds, strict=True))
            print(
                f"why {option}: one minute {short_s:.2f} s, full {full_s:.2f} s, ratio "
                f"{median(b / a for a, b in rounds):.2f}"
            )


if __name__ == "__main__":
    main()
