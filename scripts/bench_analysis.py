"""How long `vllm-probe summary` takes, against a bare json.loads loop over the same records.

Each is a process of its own, start-up included, and they take turns. The inputs go into the
temporary directory: about 0.7 GB, and 3.3 GB more with --large.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

RANKS = 4
LOOP = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
SUMMARY = "from vllm_probe.cli import main; main()"
ALWAYS = ("step.execute", "step.sample", "model.forward")
DETAIL = (
    "model.embed", "layer.input_norm", "layer.full_attn", "full_attn.attention", "layer.mlp",
    "layer.post_attn_norm", "tp.all_reduce", "model.final_norm", "model.logits",
)  # fmt: skip


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def records(count: int) -> Iterator[tuple[int, str]]:
    """Each record's rank and JSON, as a TP=4 server with the default settings would write them."""
    rng = random.Random(0)
    for step in range(count // RANKS):
        requests, context_len = rng.randint(1, 64), rng.randint(1, 4000)
        prefill_tokens = rng.randint(16, 2048) if rng.random() < 0.05 else 0
        detail = step < 16 or step % 128 == 0
        usual_ms = (4 + (requests + prefill_tokens) / 40) * (9 if rng.random() < 0.001 else 1)
        for rank in range(RANKS):
            entered_us = 12_000 * step + rng.randint(0, 99)
            regions = {
                name: {
                    "count": 1,
                    "total_ms": round(usual_ms * rng.uniform(0.95, 1.05), 4),
                    "self_ms": round(usual_ms * rng.uniform(0.2, 0.25), 4),
                    "host_ms": round(rng.random(), 4),
                }
                for name in ALWAYS + DETAIL * detail
            }
            metadata = {
                "run": "20260102T030405Z-0123abcd",
                "host": "node-a",
                "pid": 90 + rank,
                "pp_rank": 0,
                "dp_rank": 0,
                "step": step,
                "time_unix_us": 1_767_323_045_000_000 + entered_us,
                "monotonic_us": 86_400_000_000 + entered_us,
                "phase": "mixed" if prefill_tokens else "decode",
                "requests": requests,
                "prefill_tokens": prefill_tokens,
                "decode_tokens": requests,
                "context_len": context_len,
                "decode_context": requests * (context_len + 1) // 2,
                "prefill_attention": prefill_tokens**2 // 2,
                "padded_tokens": (requests + prefill_tokens + 7) // 8 * 8,
                "graph": "piecewise" if prefill_tokens else "full",
                "clock": "cuda",
                "detail": detail,
                "gc_us": 0,
                "device_gap_us": rng.randint(0, 99),
                "sample_gap_us": rng.randint(0, 9),
            }
            record = {
                "schema": "bi100-profile-event-v1",
                "version": 1,
                "tp_rank": rank,
                "forward_index": step,
                "metadata": metadata,
                "regions": regions,
                "event_count": len(regions),
                "model_forward_event_count": 1,
                "counters": [],
                "host_model_start_to_flush_ms": round(rng.random(), 4),
                "host_gap_since_previous_flush_ms": round(rng.random(), 4),
            }
            yield rank, json.dumps(record, sort_keys=True, separators=(",", ":"))


def write(count: int, jsonl: Path, log: Path | None = None) -> None:
    with jsonl.open("w") as plain, open(log or os.devnull, "w") as logged:
        for number, (rank, record) in enumerate(records(count)):
            plain.write(record + "\n")
            clock = time.strftime("%H:%M:%S", time.gmtime(number // RANKS * 0.012))
            logged.write(
                f"(Worker_TP{rank} pid={90 + rank}) INFO 01-02 {clock} [log.py:1] "
                f"(VllmWorkerProcess pid={90 + rank}) [BI100_PROFILE_EVENT] {record}\n"
            )


def run(*arguments: object) -> tuple[Run, bytes]:
    start = time.perf_counter()
    command = [sys.executable, "-c", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Run(time.perf_counter() - start, cpu_seconds, usage.ru_maxrss / 1024), output


def summarize(path: Path, count: int) -> Run:
    measured, output = run(SUMMARY, "summary", path, "--json")
    if (read := json.loads(output)["records"]) != count:
        raise SystemExit(f"summary read {read} of {count} records")
    return measured


def show(name: str, runs: list[Run], comparison: str = "") -> None:
    seconds, cpu_seconds, peak_mb = (median(column) for column in zip(*runs, strict=True))
    print(f"{name:<24}{seconds:7.2f} s {cpu_seconds:7.2f} CPU s {peak_mb:6.0f} MB  {comparison}")


def speedup(baseline: list[Run], runs: list[Run]) -> str:
    ratios = [a.seconds / b.seconds for a, b in zip(baseline, runs, strict=True)]
    return (
        f"{median(ratios):.2f} times as fast as the loop ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=400_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--large", action="store_true", help="also ten times as many records")
    options = parser.parse_args()
    count = options.records // RANKS * RANKS
    with tempfile.TemporaryDirectory() as directory:
        jsonl, log = Path(directory, "records.jsonl"), Path(directory, "server.log")
        write(count, jsonl, log)
        print(f"{count:,} records, {jsonl.stat().st_size / 1e6:.0f} MB, {os.cpu_count()} cores")
        rounds = [
            (run(LOOP, jsonl)[0], summarize(jsonl, count), summarize(log, count))
            for _ in range(options.rounds)
        ]
        loop, from_jsonl, from_log = map(list, zip(*rounds, strict=True))
        show("json.loads loop", loop)
        show("summary of JSONL", from_jsonl, speedup(loop, from_jsonl))
        show("summary of a log", from_log, speedup(loop, from_log))
        if options.large:
            write(10 * count, jsonl)
            large = summarize(jsonl, 10 * count)
            growth = large.seconds / median(each.seconds for each in from_jsonl)
            show(f"summary of {10 * count:,}", [large], f"{growth:.1f} times the time")


if __name__ == "__main__":
    main()
