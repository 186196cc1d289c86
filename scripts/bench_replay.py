"""How fast a replay is: against vLLM's own scheduler, at ten times the requests, and in a search.

    .envs/vllm-0.32/bin/python scripts/bench_replay.py AzureLLMInferenceTrace_conv.csv

That file is an hour of a chat service's requests, from github.com/Azure/AzurePublicDataset.
"""

import csv
import json
import lzma
import sys
import tempfile
import time
from bisect import bisect_left
from datetime import datetime
from pathlib import Path
from statistics import median
from unittest.mock import patch

import msgspec

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.bench_analysis import SUMMARY, run
from tests.serving import scheduler_host as host
from tests.serving.server import model_arguments
from vllm_probe.analysis.plan import make_plan
from vllm_probe.analysis.read.selection import Selection
from vllm_probe.analysis.simulate.costs import EXPECTED, Curve, StepCosts
from vllm_probe.analysis.simulate.scheduler import Limits, Replay
from vllm_probe.analysis.simulate.traffic import traffic_of
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.scheduler import Engine
from vllm_probe.formats.slo import Slo

# scheduler_host.py's costs: 5 ms a step, and 0.1 ms for each token in it.
HOST_COSTS = StepCosts(*[Curve([1], [5100], 0, 0, 0, token_us=100)] * 2)
# A server that the hour's peak does not overload, so that there are flags to search for.
COSTS = StepCosts(*[Curve([1], [10_000], 0, 0.02, 0, token_us=50)] * 2)
UNTESTED = "import vllm_probe.analysis.history.summary as s; s.tested = lambda found, *_: found; "
EPOCH_US = 1_700_000_000_000_000


def request(at_us, prompt_tokens, output_tokens):
    times = EPOCH_US + at_us, at_us, 0, 0
    return RequestRow("replay", 0, "", *times, prompt_tokens, output_tokens, "length", sent_us=0)


def replay_s(rows, limits, costs=COSTS):
    traffic, times_s = traffic_of(rows, limits.block_tokens, True), []
    for _ in range(3):
        began_s = time.process_time()
        Replay(traffic, limits, costs, EXPECTED).run()
        times_s.append(time.process_time() - began_s)
    return median(times_s)


def against_vllm(folder):
    """Only the time inside vLLM's three methods counts as its own."""
    model = str(folder / model_arguments("dense", folder)[0])
    arguments = host.EngineArgs(model, skip_tokenizer_init=True, block_size=16, max_model_len=512)
    host.kv_cache_utils.init_none_hash(host.sha256)
    engine, spent_s = host.Engine(arguments.create_engine_config(), count=3000), []

    def timed(method):
        def call(*args):
            began_s = time.perf_counter()
            result = method(*args)
            spent_s.append(time.perf_counter() - began_s)
            return result

        return call

    for name in ("add_request", "schedule", "update_from_output"):
        setattr(engine.scheduler, name, timed(getattr(engine.scheduler, name)))
    with patch.object(engine, "note_batch", engine.batches.append):
        engine.serve(dict)
    rows = [
        request(engine.arrivals_us[name], each.num_prompt_tokens, each.num_output_tokens)
        for name, each in engine.requests.items()
    ]
    limits, steps = Limits(engine.budget, engine.seqs, engine.blocks, 16), []
    Replay(traffic_of(rows, 16, True), limits, HOST_COSTS, EXPECTED, steps).run()
    assert len(steps) == len(engine.batches)
    ratio = sum(spent_s) / replay_s(rows, limits, HOST_COSTS)
    print(f"The same {len(steps):,} steps: {ratio:.0f} times as fast as vLLM's scheduler")


def read_hour(path):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        _, *lines = csv.reader(file)
    times_s = [datetime.fromisoformat(line[0][:26]).timestamp() for line in lines]
    return [
        request(round(1e6 * (1 + at_s - times_s[0])), int(line[1]), max(1, int(line[2])))
        for at_s, line in zip(times_s, lines, strict=True)
    ]


def write_launch(folder, rows, limits):
    """What the probe would have saved of a server that served these requests."""
    steps, by_arrival = [], {row.monotonic_us: row for row in rows}
    traffic = traffic_of(rows, limits.block_tokens, True)
    for served in Replay(traffic, limits, COSTS, EXPECTED, steps).run().requests:
        row = by_arrival[served.arrival_us]
        row.first_token_us, row.end_us = round(served.first_token_us), round(served.total_us)
    starts_us = [step.monotonic_us for step in steps]
    for row in rows:
        row.first_step = row.first_token_step = bisect_left(starts_us, row.monotonic_us)
    for step in steps:
        step.time_unix_us += EPOCH_US
    records = [record_of(step) for step in steps]
    rows = sorted(rows, key=lambda row: row.monotonic_us + row.end_us)
    folder.mkdir()
    for name, lines in ("scheduler", steps), ("requests", rows), ("records", records):
        for number, at in enumerate(range(0, len(lines), 20_000)):
            path = folder / f"{name}-a-1.{number + 1:06d}.jsonl"
            path.write_bytes(msgspec.json.Encoder().encode_lines(lines[at : at + 20_000]))
    about = {"run": "replay", "host": "a"}
    engine = Engine(
        **about, pid=1, dp_rank=0, id_key="", max_num_seqs=limits.seqs, kv_blocks=limits.blocks,
        max_num_batched_tokens=limits.step_tokens, kv_block_tokens=limits.block_tokens,
    )  # fmt: skip
    (folder / "engine-a-1.json").write_text(engine.model_dump_json())
    launch = about | {"created_at": "", "versions": {}, "argv": [], "flags": {}, "settings": {}}
    (folder / "launch.json").write_text(json.dumps(launch))
    return str(folder)


def record_of(step):
    names = "run", "step", "time_unix_us", "monotonic_us", "requests", "prefill_tokens"
    facts = {name: getattr(step, name) for name in (*names, "decode_tokens", "decode_context")}
    facts |= {"host": "a", "pid": 1, "phase": "mixed" if step.prefill_tokens else "decode"}
    regions = {"step.execute": {"count": 1, "total_ms": step.interval_us / 1000}}
    about = {"schema": "bi100-profile-event-v1", "version": 1, "tp_rank": 0}
    return about | {"forward_index": step.step, "metadata": facts, "regions": regions}


def main(path):
    hour, limits = read_hour(Path(path)), Limits(8192, 256, 40_000, 16)
    with tempfile.TemporaryDirectory() as directory:
        against_vllm(Path(directory))
        whole_s, tenth = replay_s(hour, limits), hour[: len(hour) // 10]
        span_us = tenth[-1].monotonic_us
        tenfold = [
            request(row.monotonic_us + n * span_us, row.prompt_tokens, row.output_tokens)
            for n in range(10)
            for row in tenth
        ]
        growth = replay_s(tenfold, limits) / replay_s(tenth, limits)
        print(f"The hour: {whole_s:.2f} s. Ten times the requests take {growth:.1f} times as long")
        folder = write_launch(Path(directory, "hour"), hour, limits)
        for slo in None, Slo(ttft=1000, tpot=18):
            began_s = time.process_time()
            plan = make_plan([folder], Selection(), slo, None)
            assert not (plan.declined or plan.overloaded or plan.meets_targets), (
                "nothing was searched"
            )
            ratio = (time.process_time() - began_s) / whole_s
            print(f"`plan` of the hour, with targets {slo}: the time of {ratio:.1f} replays")
        for count in 100, 600, 6000:
            folder = write_launch(
                Path(directory, str(count)), read_hour(Path(path))[:count], limits
            )
            rounds = [
                [run(code, "summary", folder, "--json") for code in (SUMMARY, UNTESTED + SUMMARY)]
                for _ in range(3)
            ]
            assert b"replay of" in rounds[0][0][1]
            ratio = median(tested.seconds / other.seconds for (tested, _), (other, _) in rounds)
            print(f"`summary` of {count:,} requests: {ratio:.2f} times as long with tested advice")


if __name__ == "__main__":
    main(*sys.argv[1:])
