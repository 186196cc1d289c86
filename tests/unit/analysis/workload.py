"""A made-up server whose true times are known, and the means to save what it records."""

import json
import random
from dataclasses import dataclass, field

from typer.testing import CliRunner

from vllm_probe.cli import app

RUN = "20260102T030405Z-0123abcd"
START_US = 1_767_323_045_000_000  # 2026-01-02T03:04:05Z
# The parts of model.forward. The rest of it, 0.05, is in no region.
LAYERS = {"layer.mlp": 0.45, "layer.full_attn": 0.3, "layer.input_norm": 0.1, "tp.all_reduce": 0.1}


@dataclass
class Step:
    """One step before it is recorded. `plant` may change any of it."""

    number: int
    phase: str
    requests: int
    tokens: int
    context_len: int
    gap_ms: float
    # Each rank's self time in each region.
    ms: list[dict[str, float]]
    start_late_ms: list[float]
    gc_ms: list[float]
    metadata: dict = field(default_factory=dict)


def serve(
    steps=200,
    *,
    ranks=1,
    seed=0,
    noise=0.0,
    batches=(8,),
    contexts=(100, 100),
    prefill_every=0,
    detail_every=1,
    hidden=(),
    clock="cuda",
    run=RUN,
    plant=lambda step: None,
):
    """Records. With the defaults a forward takes 10 ms, 9 of them in the model, then a 1 ms gap."""
    rng = random.Random(seed)
    records, now_ms = [], 0.0
    for number in range(steps):
        prefill = prefill_every and number % prefill_every == 0
        requests = 1 if prefill else rng.choice(batches)
        tokens, context_len = (256, 0) if prefill else (requests, rng.randint(*contexts))
        model_ms = 8 + tokens / 8
        usual = {name: share * model_ms for name, share in LAYERS.items()}
        usual |= {"model.forward": 0.05 * model_ms, "step.execute": 0.6, "step.sample": 0.4}
        usual["layer.full_attn"] += 0 if prefill else (context_len - 100) / 500
        ms = [
            {name: value * rng.lognormvariate(0, noise) for name, value in usual.items()}
            for _ in range(ranks)
        ]
        phase = "prefill" if prefill else "decode"
        step = Step(number, phase, requests, tokens, context_len, 1, ms, [0] * ranks, [0] * ranks)
        plant(step)
        # The all-reduce makes every rank finish with the last.
        ends = [late + sum(own.values()) for late, own in zip(step.start_late_ms, ms, strict=True)]
        now_ms += step.gap_ms
        for rank in range(ranks):
            ms[rank]["tp.all_reduce"] += max(ends) - ends[rank]
            detail = bool(detail_every) and (number < 16 or number % detail_every == 0)
            records.append(_record(step, rank, now_ms, detail, hidden, clock, run))
        now_ms += max(ends)
    return records


def _record(step, rank, now_ms, detail, hidden, clock, run):
    own = step.ms[rank]
    inner = {name: ms for name, ms in own.items() if not name.startswith("step.")}
    seen = {n: ms for n, ms in inner.items() if detail and n not in (*hidden, "model.forward")}
    model_ms = sum(inner.values())
    times = {name: (ms, ms) for name, ms in seen.items()} | {
        "model.forward": (model_ms, model_ms - sum(seen.values())),
        "step.execute": (model_ms + own["step.execute"], own["step.execute"]),
        "step.sample": (own["step.sample"], own["step.sample"]),
    }
    regions = {
        name: {
            "count": 1,
            "total_ms": round(total, 4),
            "self_ms": round(alone, 4),
            "host_ms": round(total if clock == "host" else total / 10, 4),
        }
        for name, (total, alone) in times.items()
    }
    decoding = step.phase == "decode"
    gap_ms = step.gap_ms + step.start_late_ms[rank]
    metadata = {
        "run": run,
        "host": "node-a",
        "pid": 90 + rank,
        "pp_rank": 0,
        "dp_rank": 0,
        "step": step.number,
        "time_unix_us": START_US + round(1000 * (now_ms + step.start_late_ms[rank])),
        "phase": step.phase,
        "requests": step.requests,
        "prefill_tokens": 0 if decoding else step.tokens,
        "decode_tokens": step.tokens if decoding else 0,
        "context_len": step.context_len,
        "clock": clock,
        "detail": detail,
        "gc_us": round(1000 * step.gc_ms[rank]),
    }
    if clock == "cuda":
        metadata |= {"graph": "none", "device_gap_us": round(1000 * gap_ms)}
    return {
        "schema": "bi100-profile-event-v1",
        "version": 1,
        "tp_rank": rank,
        "forward_index": step.number,
        "metadata": metadata | step.metadata,
        "regions": regions,
        "event_count": len(regions),
        "model_forward_event_count": 1,
        "counters": [],
        "host_model_start_to_flush_ms": round(model_ms + own["step.sample"], 4),
        "host_gap_since_previous_flush_ms": round(gap_ms + own["step.execute"], 4),
    }


def as_older_tools_wrote(record):
    kept = {name: r for name, r in record["regions"].items() if not name.startswith("step.")}
    return record | {
        "metadata": {"phase": record["metadata"]["phase"], "build": "vendor-7"},
        "regions": {name: {"count": 1, "total_ms": r["total_ms"]} for name, r in kept.items()},
    }


def compact(record):
    return json.dumps(record, sort_keys=True, separators=(",", ":"))


def log_line(record):
    rank = record["tp_rank"]
    return (
        f"(Worker_TP{rank} pid={90 + rank}) INFO 01-02 03:04:05 [log.py:1] "
        f"(VllmWorkerProcess pid={90 + rank}) [BI100_PROFILE_EVENT] {compact(record)}"
    )


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_jsonl(path, values):
    return write_lines(path, map(json.dumps, values))


def write_launch(directory, records, name=RUN, **launch):
    folder = directory / name
    for rank in {record["tp_rank"] for record in records}:
        own = [record for record in records if record["tp_rank"] == rank]
        write_jsonl(folder / f"records-node-a-{90 + rank}.jsonl", own)
    usual = {"run": name, "created_at": "2026-01-02T03:04:05Z", "host": "node-a", "argv": []}
    usual |= {"versions": {"vllm": "0.35.0"}, "flags": {}, "settings": {}}
    write_jsonl(folder / "launch.json", [usual | launch])
    return folder


def stall(kind, step=None, **fields):
    process = {"role": "worker", "host": "node-a", "pid": 90, "tp_rank": 0}
    usual = {"kind": kind, "run": RUN, "process": process, "time_unix_us": START_US + 500_000}
    return usual | {"seconds": 0.3, "coroutine": "f", "where": "a.py:1", "step": step} | fields


def command(*arguments, stdin=None, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def summary(*arguments, stdin=None):
    return json.loads(command("summary", *arguments, "--json", stdin=stdin).stdout)
