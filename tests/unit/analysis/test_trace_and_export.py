import csv
import json
import subprocess
import sys
from itertools import pairwise

import duckdb
import pytest

from tests.unit.analysis.engine_model import FEW_BLOCKS, simulate
from tests.unit.analysis.workload import (
    START_US,
    as_older_tools_wrote,
    command,
    log_line,
    serve,
    stall,
    write_jsonl,
    write_launch,
    write_lines,
)
from vllm_probe.analysis.render import trace


def slices(path, tmp_path):
    command("trace", path, "-o", tmp_path / "trace.json")
    document = json.loads((tmp_path / "trace.json").read_text())
    return [event for event in document["traceEvents"] if event["ph"] == "X"], document


def test_a_trace_has_a_track_per_rank_and_regions_only_as_arguments(tmp_path):
    def plant(step):
        step.start_late_ms[1] = 2

    events, document = slices(write_launch(tmp_path, serve(3, ranks=2, plant=plant)), tmp_path)
    assert [(e["pid"], e["name"], e["ts"], e["dur"]) for e in events] == [
        *((1, "decode", 13_000 * n, 12_000) for n in range(3)),
        *((2, "decode", 13_000 * n + 2000, 10_000) for n in range(3)),
    ]
    assert events[0]["args"]["regions"]["layer.mlp"]["self_ms"] == 4.05
    assert document["otherData"]["origin_unix_us"] == START_US + 1000
    names = [e["args"]["name"] for e in document["traceEvents"] if e["name"] == "thread_name"]
    assert names == ["rank 0", "rank 1"]


def test_forwards_launched_ahead_of_the_device_do_not_overlap(tmp_path):
    def plant(step):
        step.metadata["time_unix_us"] = START_US + 4000 * step.number

    events, _ = slices(write_launch(tmp_path, serve(4, plant=plant)), tmp_path)
    assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(events))
    assert (events[0]["args"]["forward_ms"], events[0]["args"]["clipped"]) == (10, True)


def test_stalls_lie_beside_their_process_s_forwards(tmp_path):
    folder = write_launch(tmp_path, serve(3))
    server = {"role": "api_server", "host": "node-a", "pid": 1}
    write_jsonl(folder / "stalls-a-1.jsonl", [stall("gc"), stall("event_loop", process=server)])
    events, _ = slices(folder, tmp_path)
    found = [(e["pid"], e["ts"], e["dur"]) for e in events if e["cat"] == "stall"]
    assert found == [(1, 499_000, 300_000), (2, 499_000, 300_000)]


def test_no_start_time_is_invented(tmp_path):
    log = write_lines(tmp_path / "log", [log_line(as_older_tools_wrote(r)) for r in serve(3)])
    earlier = write_lines(tmp_path / "trace.json", ["earlier"])
    assert "no start times" in command("trace", log, "-o", earlier, status=2).stderr
    assert earlier.read_text() == "earlier\n"


def test_too_long_a_trace_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_FORWARDS", 5)
    arguments = ("trace", write_launch(tmp_path, serve(6)), "-o", tmp_path / "trace.json")
    assert "--since" in command(*arguments, status=2).stderr
    command(*arguments, "--since", "0.03s")


def test_export_keeps_every_fact(tmp_path):
    records = serve(5, ranks=2) + [as_older_tools_wrote(record) for record in serve(1)]
    records[-1]["counters"] = [{"name": "cache.miss", "count": 2}]
    output = tmp_path / "it's.parquet"
    command("export", write_lines(tmp_path / "log", map(log_line, records)), "-o", output)
    forwards = duckdb.read_parquet(str(output))
    regions = duckdb.read_parquet(str(tmp_path / "it's.regions.parquet"))
    assert forwards.aggregate("count(*), sum(forward_ms), sum(decode_tokens)").fetchall()[0] == (
        11,
        109,
        80,
    )
    mlp = forwards.join(regions, "id").filter("region = 'layer.mlp'")
    assert mlp.aggregate("count(*), count(self_ms), max(total_ms)").fetchall()[0] == (11, 10, 4.05)
    metadata, counters = (
        forwards.filter("time_unix_us IS NULL").select("metadata, counters").fetchall()[0]
    )
    assert json.loads(metadata) == records[-1]["metadata"]
    assert json.loads(counters) == records[-1]["counters"]


def test_exported_columns_keep_their_names_types_and_places(tmp_path):
    command("export", write_launch(tmp_path, serve(3)), "-o", tmp_path / "a.parquet")

    def columns(name):
        table = duckdb.read_parquet(str(tmp_path / name))
        return " ".join(f"{c}:{t}" for c, t in zip(table.columns, table.types, strict=True))

    assert columns("a.parquet").startswith(
        "id:BIGINT run:VARCHAR host:VARCHAR pid:BIGINT dp_rank:INTEGER pp_rank:INTEGER "
        "tp_rank:INTEGER step:BIGINT time_unix_us:BIGINT phase:VARCHAR requests:BIGINT "
        "prefill_tokens:BIGINT decode_tokens:BIGINT context_len:BIGINT padded_tokens:BIGINT "
        "graph:VARCHAR clock:VARCHAR detail:BOOLEAN forward_ms:DOUBLE gc_ms:DOUBLE "
        "device_gap_ms:DOUBLE host_model_start_to_flush_ms:DOUBLE "
        "host_gap_since_previous_flush_ms:DOUBLE metadata:VARCHAR counters:VARCHAR "
        "monotonic_us:BIGINT sample_gap_ms:DOUBLE engine_step:BIGINT running:BIGINT "
        "waiting:BIGINT kv_usage:DOUBLE preemptions:BIGINT"
    )
    assert columns("a.regions.parquet").startswith(
        "id:BIGINT run:VARCHAR dp_rank:INTEGER pp_rank:INTEGER tp_rank:INTEGER step:BIGINT "
        "phase:VARCHAR detail:BOOLEAN region:VARCHAR count:BIGINT total_ms:DOUBLE self_ms:DOUBLE "
        "host_ms:DOUBLE timed_count:BIGINT"
    )


def test_a_name_that_ends_in_csv_gives_the_same_tables_as_csv(tmp_path):
    folder, suffix = simulate(tmp_path, requests=2, ranks=2).folder, ".CSV"
    for ending in (suffix, ".parquet"):
        command("export", folder, "-o", tmp_path / f"a{ending}")
    for name in ("a", "a.regions", "a.requests", "a.steps"):
        parquet = duckdb.read_parquet(str(tmp_path / f"{name}.parquet"))
        with (tmp_path / f"{name}{suffix}").open(newline="") as file:
            header, *rows = csv.reader(file)
        assert header == parquet.columns
        texts = parquet.select("coalesce(COLUMNS(*)::VARCHAR, '')").fetchall()
        assert sorted(map(tuple, rows)) == sorted(texts)


TEXTS = [
    *((text, True) for text in ("=1+1", "+1", "-1", "@A1", "  =1", "\t1", "\uff1d1", "'a")),
    *((text, True) for text in ("\r1", "12e45", "007", "1/2", "TRUE")),
    *((text, False) for text in ("a=1", 'a","=1', "a\n=1", "模型", "10.0.0.1", "12e4f")),
]


def test_text_stays_text_in_a_csv_and_is_exact_in_parquet(tmp_path):
    texts = [text for text, _ in TEXTS]
    folder = simulate(tmp_path, requests=len(texts), tenant=lambda n, _: texts[n]).folder
    places = {"a": "host", "a.regions": "region", "a.requests": "group", "a.steps": "limit"}
    for path in (*folder.glob("records-*"), *folder.glob("scheduler-*")):
        rows = list(map(json.loads, path.read_text().splitlines()))
        for row, text in zip(rows, texts, strict=False):
            if "regions" in row:
                row["metadata"]["host"] = text
                row["regions"][text] = next(iter(row["regions"].values()))
            else:
                row["limit"] = text
        write_jsonl(path, rows)
    for suffix in ("csv", "parquet"):
        command("export", folder, "-o", tmp_path / f"a.{suffix}")
    for name, column in places.items():
        with (tmp_path / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            cells = {row[column] for row in csv.DictReader(file)}
        assert cells >= {"'" * marked + text for text, marked in TEXTS}
        table = duckdb.read_parquet(str(tmp_path / f"{name}.parquet"))
        assert {text for (text,) in table.select(f'"{column}"').fetchall()} >= set(texts)


STATE = ("running", "waiting", "kv_usage", "preemptions")


def scheduler_states(folder):
    lines = [line for path in folder.glob("scheduler-*") for line in path.read_text().splitlines()]
    rows = map(json.loads, lines)
    return {(row["dp_rank"], row["step"]): tuple(row.get(n, 0) for n in STATE) for row in rows}


def test_each_exported_forward_has_its_own_engine_s_state(tmp_path):
    served = simulate(tmp_path, dp=2, ranks=2, requests=12, **FEW_BLOCKS)
    repeated = next(served.folder.glob("scheduler-*"))
    repeated.write_text(2 * repeated.read_text())
    command("export", served.folder, "-o", tmp_path / "a.parquet")
    table = duckdb.read_parquet(str(tmp_path / "a.parquet"))
    rows = table.select("dp_rank", "engine_step", *STATE).fetchall()
    assert len(rows) == 2 * served.steps
    assert {row[:2]: row[2:] for row in rows} == scheduler_states(served.folder)
    assert sum(row[-1] for row in rows) == 2 * served.preemptions > 0


def test_a_trace_s_counters_give_the_state_at_every_forward(tmp_path):
    served = simulate(tmp_path, dp=2, requests=12, **FEW_BLOCKS)
    _, document = slices(served.folder, tmp_path)
    events = [event for event in document["traceEvents"] if event["ph"] in ("C", "X")]
    counters, seen = {}, {}
    for event in sorted(events, key=lambda event: (event["ts"], event["ph"])):
        pid = event["pid"]
        if event["ph"] == "C":
            counters[pid, event["name"]] = event["args"]["value"]
        else:
            seen[pid - 1, event["args"]["engine_step"]] = tuple(counters[pid, n] for n in STATE)
    assert seen == scheduler_states(served.folder)


def test_without_the_scheduler_s_rows_its_state_is_absent(tmp_path):
    folder = simulate(tmp_path, requests=3, old=True).folder
    assert "C" not in {event["ph"] for event in slices(folder, tmp_path)[1]["traceEvents"]}
    command("export", folder, "-o", tmp_path / "a.parquet")
    table = duckdb.read_parquet(str(tmp_path / "a.parquet"))
    assert table.select(*STATE).distinct().fetchall() == [(None,) * 4]


def test_a_field_added_to_the_record_s_definition_is_exported_and_traced(tmp_path):
    program = """
from vllm_probe.formats import record
class Metadata(record.Metadata):
    order: str | None = None
    queue_us: record.Count | None = None
record.Metadata = Metadata
import sys
from vllm_probe.cli import app
for name in ("export", "trace"):
    app([name, sys.argv[1], "-o", f"{sys.argv[1]}/{name}"], standalone_mode=False)
"""
    added = {"order": "fifo", "queue_us": 1500, "sample_gap_us": 2000, "monotonic_us": 77}
    folder = write_launch(tmp_path, serve(1, plant=lambda step: step.metadata.update(added)))
    subprocess.run([sys.executable, "-c", program, folder], check=True)
    table = duckdb.read_parquet(str(folder / "export"))
    assert table.select('"order", queue_ms, sample_gap_ms, monotonic_us').fetchall() == [
        ("fifo", 1.5, 2, 77)
    ]
    event = json.loads((folder / "trace").read_text())["traceEvents"][-1]
    assert (event["args"]["order"], event["args"]["queue_ms"]) == ("fifo", 1.5)
    assert (event["args"]["forward_ms"], event["dur"]) == (10, 12_000)


@pytest.mark.parametrize("name", ["report", "trace", "export"])
def test_a_bad_output_is_refused_and_the_input_kept(name, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", serve(3))
    before = path.read_bytes()
    assert "one of the inputs" in command(name, path, "-o", path, status=2).stderr
    assert "is a directory" in command(name, path, "-o", tmp_path, status=2).stderr
    assert "no directory" in command(name, path, "-o", tmp_path / "a/b", status=2).stderr
    assert path.read_bytes() == before
