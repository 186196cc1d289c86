"""What a release stored must open, whole, in every later one. Never edit these samples.

The launches are those of real TP=2 servers, with their paths and host name replaced:

- `segfault`: rank 0 segfaulted. It was shortened.
- `running`, `hung` and `stopped` are copies of one launch of release e09092b: while it served,
  while rank 1 kept the GIL, and after that rank had recovered and the server was stopped.
  Each `answers.json` has what that release's commands printed for it.

`out_of_memory` is a whole launch of release 460c5ee, with a capture and a held event loop. Rank 1
ran out of memory. It has an `answers.json` too.

`preempted` is a real server with five KV blocks. It has the scheduler's, request and host rows.
`rollups` has a TP=2 server's minutes and hours, without their raw rows.
`late_and_lost` has an API server's late deliveries with their rollup, and an engine's losses.
`capture` has the files of a capture of a compiled TP=2 server on the CPU, and a made-up request.

The GPU readings are made up. The heartbeat is from its real writer, with the boot id replaced.
"""

import json
from pathlib import Path

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.rig import read_series
from tests.serving.server import probe_json
from vllm_probe.agent.metrics.exposition import StateCollector
from vllm_probe.cli.serve_metrics import newest_readings
from vllm_probe.formats import layout
from vllm_probe.formats.bundle import Bundle
from vllm_probe.formats.capture import CaptureAnswer, CaptureRequest
from vllm_probe.formats.check import Check
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.gpu import GpuSample
from vllm_probe.formats.heartbeat import Heartbeat
from vllm_probe.formats.host import HostSample
from vllm_probe.formats.launch import Launch, Stopping
from vllm_probe.formats.loss import Losses
from vllm_probe.formats.reading import parse_saved
from vllm_probe.formats.request import RequestRow
from vllm_probe.formats.request_index import read_index
from vllm_probe.formats.rollup import TOTALS, decode_lines, encode_line
from vllm_probe.formats.scheduler import Engine, SchedulerStep
from vllm_probe.formats.stall import Stall
from vllm_probe.formats.state import State

V1 = Path(__file__).parents[1] / "fixtures/formats/v1"
SEGFAULT, RUNNING, HUNG, STOPPED, PREEMPTED, OUT_OF_MEMORY = (
    layout.launch_folders(V1 / name)[0]
    for name in ("segfault", "running", "hung", "stopped", "preempted", "out_of_memory")
)
# Sentences for people. They may be reworded.
PROSE = ("text", "evidence", "advice", "notes", "reason", "explanation", "verdict")


def differences(old, new, path="", free=()):
    """Where `new` lacks a key of `old`, or has another value. Keys in `free` may have any."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key not in new:
                yield f"{path}.{key} is missing"
            elif key not in free:
                yield from differences(value, new[key], f"{path}.{key}", free)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{place}]", free)
    elif new != (pytest.approx(old) if isinstance(old, float) else old):
        yield f"{path} was {old!r:.200} and is {new!r:.200}"


@pytest.mark.parametrize(
    ("format", "pattern"),
    [
        (Launch, layout.LAUNCH),
        (Stopping, layout.STOPPING),
        (State, layout.STATES),
        (Bundle, layout.BUNDLES),
        (Check, layout.CHECKS),
        (Stall, "stalls-*"),
        (GpuSample, "gpu-*"),
        (Heartbeat, layout.HEARTBEAT),
        (Engine, layout.ENGINES),
        (Losses, layout.LOSSES),
        (CaptureRequest, layout.CAPTURE_REQUEST),
        (CaptureAnswer, layout.CAPTURE_ANSWERS),
    ],
)
def test_every_key_and_value_of_a_saved_file_is_kept(format, pattern):
    texts = [
        text
        for path in V1.rglob(pattern)
        for text in (
            path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
        )
    ]
    assert texts
    for text in texts:
        read = parse_saved(format, text).model_dump(mode="json", by_alias=True)
        # A time is parsed, and may be spelled differently afterwards.
        assert list(differences(json.loads(text), read, free=["created_at"])) == []


@pytest.mark.parametrize(
    ("format", "series"),
    [
        (SchedulerStep, layout.SCHEDULER),
        (RequestRow, layout.REQUESTS),
        (HostSample, layout.HOST),
        (Delivery, layout.DELIVERIES),
    ],
)
def test_every_key_and_value_of_a_saved_row_is_kept(format, series):
    folders = PREEMPTED, OUT_OF_MEMORY, V1 / "late_and_lost"
    rows = [row for folder in folders for row in read_series(folder, series)]
    assert rows
    for row in rows:
        read = msgspec.json.encode(msgspec.json.decode(json.dumps(row), type=format))
        assert list(differences(row, json.loads(read))) == []


def test_every_key_and_value_of_a_saved_rollup_is_kept():
    lines = [line for path in V1.rglob("rollups-*") for line in path.read_bytes().splitlines()]
    rollups = [rollup for line in lines for rollup in decode_lines(line)]
    assert {rollup.series for rollup in rollups} == set(TOTALS)
    assert {rollup.period_s for rollup in rollups} == {60, 3600}
    for line, rollup in zip(lines, rollups, strict=True):
        rollup.totals = msgspec.Raw(msgspec.json.encode(rollup.read(TOTALS[rollup.series])))
        kept = json.loads(encode_line(rollup))
        # A group is an array, which gains its new fields at the end.
        for phase in kept["totals"].get("phases", {}).values():
            for group in (
                *phase.get("shapes", {}).values(),
                *phase.get("detail_shapes", {}).values(),
            ):
                assert not any(group[7:])
                del group[7:]
        assert list(differences(json.loads(line), kept, free=["crc32"])) == []


def test_the_summary_reads_the_saved_rollups():
    summary = probe_json("summary", V1 / "rollups")
    assert [rank["count"] for rank in summary["ranks"]] == [2419, 2500]
    assert summary["phases"]["decode"]["p50_ms"] == pytest.approx(20, rel=0.02)
    assert summary["gpus"][0]["throttle_reasons"] == ["sw_thermal"]


def test_a_saved_request_is_found_by_its_id_through_the_saved_index():
    assert read_index(*layout.series_files(PREEMPTED, layout.REQUESTS))
    (request,) = probe_json("why", PREEMPTED, "--request", "cmpl-2620cdd621b7")["requests"]
    assert (request["prompt_tokens"], request["output_tokens"]) == (30, 45)
    assert request["main_cause"] == "preempted"


def test_the_summary_reads_the_saved_scheduler_rows():
    summary = probe_json("summary", PREEMPTED)
    assert (summary["scheduler"]["preemptions"], summary["first_token"]["count"]) == (3, 73)
    assert (summary["findings"][0]["kind"], summary["skipped"]) == ("preemption", 0)


def test_the_summary_reads_a_saved_capture():
    summary = probe_json("summary", *(V1 / "capture").glob("*.trace.json.gz"))
    assert sorted((trace["rank"], trace["steps"]) for trace in summary["traces"]) == [
        (0, 6),
        (1, 6),
    ]
    regions = {row["region"] for row in summary["regions"] if row["self_ms"]}
    assert regions >= {"layer.full_attn", "layer.moe", "layer.norms", "tp.all_reduce"}
    assert {row["part"] for row in summary["near_limit"]["parts"]} == {"step", "attention", "mlp"}


def test_the_commands_read_the_segfault():
    summary, verdict = probe_json("summary", SEGFAULT), probe_json("explain", SEGFAULT)
    assert (summary["records"], summary["skipped"]) == (12, 0)
    assert (verdict["kind"], verdict["rank"], verdict["signal"]) == ("worker_died", 0, 11)


@pytest.mark.parametrize("command", ["summary", "explain", "stalls"])
@pytest.mark.parametrize(
    "launch", [RUNNING, HUNG, STOPPED, OUT_OF_MEMORY], ids=lambda path: path.parent.name
)
def test_the_commands_answer_as_the_release_that_wrote_the_launch_did(launch, command, monkeypatch):
    monkeypatch.chdir(V1)
    old = json.loads(launch.with_name("answers.json").read_text())[command]
    if (launch, command) == (RUNNING, "explain"):
        # That release took a copy of a running server's folder for a killed server's.
        old |= dict.fromkeys(("kind", "who", "source")) | {"status": "running"}
    if (launch, command) == (STOPPED, "summary"):
        # Its summary had a rule of its own, by which steps of 1.6 and 2.3 times the usual were
        # slow. The one rule in ledger/slow_rule.py asks for three times.
        old["slow_steps"] = {"count": 0, "excess_ms": 0.0, "time_share": 0.0}
    if (launch, command) == (OUT_OF_MEMORY, "summary"):
        # These are estimates, and the requests' time has gained their way to the engine.
        new = probe_json(command, launch.relative_to(V1))
        assert new["delays"]["request_s"] == pytest.approx(old.pop("delays")["request_s"], rel=0.1)
        assert new["engine_time"] == pytest.approx(old.pop("engine_time"), abs=50)
    new = probe_json(command, launch.relative_to(V1))
    if command == "summary":
        # The usual time is fitted, so only the worst step is sure to be listed again.
        del old["slowest"][1:], new["slowest"][1:]
        for step, again in zip(old["slowest"], new["slowest"], strict=True):
            assert again["typical_ms"] == pytest.approx(step.pop("typical_ms"), rel=0.1)
        # Findings are in order of cost now, and there are more kinds.
        kinds = {finding["kind"] for finding in old.pop("findings")}
        assert kinds - {"slow_forward"} <= {finding["kind"] for finding in new["findings"]}
    assert list(differences(old, new, free=PROSE)) == []


@pytest.mark.parametrize(("launch", "forwards"), [(RUNNING, 5), (STOPPED, 7)])
def test_the_saved_states_still_give_metrics(launch, forwards):
    text = StateCollector(lambda: newest_readings(launch), pytest.fail).text().decode()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    for rank in "01":
        counts = [
            each.value
            for each in samples
            if each.labels.get("le") == "+Inf" and each.labels["tp_rank"] == rank
        ]
        assert sum(counts) == forwards
    assert len({each.labels["le"] for each in samples if "le" in each.labels}) == 12
