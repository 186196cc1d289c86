#!/usr/bin/env python3
"""The size of the page for a million requests, against the page for a thousand.

The million are copies of a busy simulated engine's ten thousand, each moved to its own time. They
are all read raw, so every timeline is full. That needs 0.6 GB in TMPDIR.

The page's own part grows until its timelines are full, which depends on steps and not on requests.
So there are two thousands: one of usual traffic, and one that the busy engine serves in seconds.
"""

import sys
import tempfile
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.bench_analysis import SUMMARY, run
from tests.unit.analysis.engine_model import simulate
from vllm_probe.analysis.render.html import plotly_script

BUSY = {"per_second": 400, "output_tokens": (4, 8)}
A_COPY, COPIES = 10_000, 100
TIMES = ("time_unix_us", "monotonic_us")
STEPS = ("step", "engine_step", "forward_index", "first_step", "first_token_step")


def repeat(served):
    shifts = dict.fromkeys(TIMES, served.engines[0].now_us + 10_000)
    shifts |= dict.fromkeys(STEPS, served.steps)
    for path in served.folder.glob("*.jsonl"):
        rows = msgspec.json.Decoder().decode_lines(path.read_bytes())
        tables = [*rows, *(row["metadata"] for row in rows if "metadata" in row)]
        moving = [(table, key) for table in tables for key in shifts if key in table]
        with path.open("ab") as file:
            for _ in range(COPIES - 1):
                for table, key in moving:
                    table[key] += shifts[key]
                file.write(msgspec.json.Encoder().encode_lines(rows))


def measure(name, served, requests):
    page = served.folder.parent / "report.html"
    measured, _ = run(SUMMARY, "report", served.folder, "-o", page)
    if f"among {requests:,} finished requests" not in page.read_text():
        raise SystemExit(f"The page for {name} does not have all its requests")
    size = page.stat().st_size
    own = size - len(plotly_script().encode())
    print(
        f"{name}: {size / 1e6:.2f} MB, {own / 1e6:.2f} MB without plotly.js, in "
        f"{measured.seconds:.1f} s and {measured.peak_mb:,.0f} MB of memory",
        flush=True,
    )
    return size, own


def main():
    with tempfile.TemporaryDirectory() as directory:
        thousands = {
            name: measure(name, simulate(Path(directory, name), requests=1000, **knobs), 1000)
            for name, knobs in (("a usual thousand", {}), ("a thousand in seconds", BUSY))
        }
        served = simulate(Path(directory, "million"), requests=A_COPY, **BUSY)
        repeat(served)
        size, own = measure("a million", served, A_COPY * COPIES)
    for name, (small, small_own) in thousands.items():
        print(f"Against {name}: {size / small:.2f} times, {own / small_own:.2f} without plotly.js")


if __name__ == "__main__":
    main()
