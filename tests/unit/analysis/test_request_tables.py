"""The tables of requests and steps that `export` writes."""

import errno
import json
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.unit.analysis.engine_model import FEATURES, FEW_SEQS, simulate
from tests.unit.analysis.workload import START_US, command, summary, write_jsonl
from vllm_probe.analysis.render import ledger_tables
from vllm_probe.ledger.request_parts import SUMS
from vllm_probe.wording import iso_time

V1 = Path(__file__).parents[2] / "fixtures/formats/v1"
PARTS = [f"{name}_ms" for name in SUMS]


def export(path, tmp_path, *options):
    said = command("export", path, "-o", tmp_path / "a.parquet", *options).stderr
    files = (tmp_path / f"a.{name}.parquet" for name in ("requests", "steps"))
    return *(pyarrow.parquet.read_table(f).to_pylist() for f in files), " ".join(said.split())


def rows_of(folder, series):
    (path,) = folder.glob(f"{series}-*")
    return path, list(map(json.loads, path.read_text().splitlines()))


def assert_parts_add_up(requests, steps):
    assert requests and steps
    for row in requests:
        assert sum(row[name] for name in PARTS) == pytest.approx(row["total_ms"], abs=0.01)
    for row in steps:
        parts_ms = [ms or 0 for name, ms in row.items() if name.endswith("_ms")]
        assert sum(parts_ms) - row["total_ms"] == pytest.approx(row["total_ms"], abs=0.01)


def test_each_request_and_step_of_each_engine_has_one_row(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_tables, "_BATCH_BYTES", 100_000)
    served = simulate(tmp_path, dp=2, requests=12, **FEATURES["encoder"], **FEW_SEQS)
    requests, steps, _ = export(served.folder, tmp_path, "--slo", "ttft:500")
    assert_parts_add_up(requests, steps)
    assert (
        len({(row["dp_rank"], row["engine_step"]) for row in steps}) == served.steps == len(steps)
    )
    truth = sorted(served.requests, key=lambda request: request.arrival_us)
    for row, request in zip(requests, truth, strict=True):
        first_us, last_us = request.chunks_us[0], request.chunks_us[-1]
        assert row["time_unix_us"] == START_US + request.arrival_us
        assert (row["total_ms"], row["output_tokens"]) == (request.total_ms, request.produced)
        assert row["per_token_ms"] == pytest.approx(
            (last_us - first_us) / (request.produced - 1) / 1000, abs=0.001
        )
        assert row["met"] == (first_us - request.arrival_us <= 500_000)
    missed = Counter(row["missed_by"] for row in requests if row["missed_by"])
    assert (
        missed and missed == summary(served.folder, "--slo", "ttft:500")["slo"]["missed_by_cause"]
    )
    busy_ms = sum(row["total_ms"] for row in steps)
    assert sum(row["engine_ms"] for row in requests) == pytest.approx(busy_ms, rel=0.01)
    assert any(row["cause_encoder_ms"] for row in steps)


def test_a_real_run_s_requests_are_divided_as_why_divides_them(tmp_path):
    requests, steps, _ = export(V1 / "preempted", tmp_path)
    assert_parts_add_up(requests, steps)
    assert max(row["sequences"] for row in requests) == 59
    # This release of the probe had no hook for LoRA, and the server had no targets.
    assert {(row["cause_lora_ms"], row["met"]) for row in requests} == {(None, None)}
    said = command("why", V1 / "preempted", "--request", "cmpl-2620cdd621b7", "--json").stdout
    (why,) = json.loads(said)["requests"]
    (row,) = (row for row in requests if iso_time(row["time_unix_us"]) == why["arrived"])
    assert [row[name] for name in PARTS] == pytest.approx(list(why["parts_ms"].values()), abs=0.2)
    assert row["cause_preemption_ms"] == pytest.approx(why["causes_ms"]["preemption"], abs=0.01)
    assert (row["main_cause"], row["main_kind"]) == (why["main_cause"], why["causes"][0]["kind"])


@pytest.mark.parametrize("lost", [slice(0, 150), slice(150, 200), slice(0, None)])
def test_a_request_that_lacks_steps_has_a_row_with_no_parts(tmp_path, lost):
    served = simulate(tmp_path, requests=12, per_second=3)
    path, rows = rows_of(served.folder, "scheduler")
    first_us, last_us = (rows[lost][end]["time_unix_us"] for end in (0, -1))
    del rows[lost]
    write_jsonl(path, rows)
    requests, _, said = export(served.folder, tmp_path, "--slo", "e2el:1")
    assert [row["total_ms"] for row in requests] == [each.total_ms for each in served.requests]
    bare = [row for row in requests if row["decode_ms"] is None]
    assert bare == [
        row for row in requests if first_us - 1000 * row["total_ms"] < row["time_unix_us"] < last_us
    ]
    assert {row[name] for row in bare for name in (*PARTS, "engine_ms", "main_cause")} == {None}
    assert {(row["met"], row["missed_by"]) for row in bare} == {(False, "unknown")}
    assert f"not all held: {len(bare)}." in said


def test_requests_outlive_every_record(tmp_path):
    folder = simulate(tmp_path, requests=3).folder
    for series in ("records", "scheduler"):
        rows_of(folder, series)[0].unlink()
    requests, steps, said = export(folder, tmp_path)
    assert (len(requests), steps) == (3, [])
    assert "no forwards" in said and "No steps" in said


def test_a_period_has_the_requests_that_ended_in_it_with_all_their_parts(tmp_path):
    folder = simulate(
        tmp_path, requests=4, per_second=1, output_tokens=(40, 41), step_ms=500
    ).folder
    for series in ("records", "scheduler"):
        path, rows = rows_of(folder, series)
        path.unlink()
        for number in range(0, len(rows), 5):
            write_jsonl(path.with_suffix(f".{number + 1:06}.jsonl"), rows[number : number + 5])
    whole, all_steps, _ = export(folder, tmp_path)
    since_us = whole[1]["time_unix_us"] + round(1000 * whole[1]["total_ms"]) - 100_000
    requests, steps, _ = export(folder, tmp_path, "--since", iso_time(since_us), "--rank", "0")
    assert [row["id"] for row in requests] == [row["id"] for row in whole[1:]]
    assert requests[0]["decode_ms"] == pytest.approx(whole[1]["decode_ms"], rel=0.01)
    assert 0 < len(steps) < len(all_steps) / 4


def test_an_older_folder_gives_empty_tables_and_says_so(tmp_path):
    requests, steps, said = export(V1 / "stopped", tmp_path)
    assert (requests, steps) == ([], [])
    assert "No requests or steps" in said


@pytest.mark.parametrize("owner, name", [(shutil, "copyfile"), (Path, "replace")])
def test_a_failure_leaves_the_earlier_files(tmp_path, monkeypatch, owner, name):
    real, out = getattr(owner, name), tmp_path / "out"

    def fail_at_the_last(source, target):
        if "steps" in Path(source).name + Path(target).name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(source, target)

    out.mkdir()
    (out / "a.csv").write_text("earlier")
    monkeypatch.setattr(owner, name, fail_at_the_last)
    said = command("export", V1 / "analysis", "-o", out / "a.csv", status=2).stderr
    assert "No space left" in " ".join(said.split())
    assert {path.name: path.read_text() for path in out.iterdir()} == {"a.csv": "earlier"}
