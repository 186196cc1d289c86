"""Rollups against the raw records that they count, through kills, clock steps and damage."""

import gzip
import json
import os
import random
import shutil
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.analysis.replica_model import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    MONDAY_US,
    Replica,
    Traffic,
    bursts,
    slower,
)
from tests.unit.analysis.workload import command, summary
from vllm_probe.agent.coarsening import coarsen_files
from vllm_probe.analysis.history.sums import RollupSums, all_batches
from vllm_probe.analysis.read import history
from vllm_probe.analysis.read.history import History
from vllm_probe.analysis.read.selection import Selection
from vllm_probe.formats import layout
from vllm_probe.formats.rollup import DAY_S, HOUR_S
from vllm_probe.formats.sketch import Sketch
from vllm_probe.wording import iso_time

TEN_MINUTES = bursts(MONDAY_US, MONDAY_US + 10 * MINUTE_US, MINUTE_US, 30)


def drop_raw(folder):
    for series in layout.SERIES:
        for path in layout.series_files(folder, series):
            path.unlink()


def rewrite(path, change):
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


def coarsen(folder, period_s):
    files = {path: path.stat() for path in layout.series_files(folder, layout.ROLLUPS)}
    coarsen_files(files, period_s, -1e9, 10**6)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-3, 1e7), min_size=1, max_size=60), st.floats(0, 1), st.integers(0, 60))
def test_a_merged_sketchs_quantile_is_within_2_percent(times_ms, quantile, cut):
    first, second = Sketch(), Sketch()
    for number, ms in enumerate(times_ms):
        (first if number < cut else second).add(ms)
    first.merge(second)
    assert first.quantile_ms(quantile) == pytest.approx(np.quantile(times_ms, quantile), rel=0.02)


@pytest.mark.parametrize("seed", range(25))
def test_every_row_is_counted_once_through_restarts_kills_and_clock_steps(seed, tmp_path):
    rng, at_us, true_ms, gaps_ms, tokens = random.Random(seed), MONDAY_US, [], [], 0
    for launch in range(rng.randint(1, 3)):
        times_us = []
        for _ in range(rng.randint(1, 200)):
            jumps = (20_000, 25 * 10**6, HOUR_US, DAY_US, -90 * 10**6, -2 * HOUR_US)
            at_us += rng.choices(jumps, (60, 20, 3, 1, 3, 1))[0]
            times_us.append(at_us)
        replica = Replica(seed=100 * seed + launch, ranks=2)
        folder = replica.write(tmp_path, times_us, raw=True)
        for path in layout.series_files(folder, layout.RECORDS):
            for record in map(json.loads, path.read_text().splitlines()):
                regions, facts = record["regions"], record["metadata"]
                true_ms.append(sum(regions[n]["total_ms"] for n in ("step.execute", "step.sample")))
                tokens += facts["prefill_tokens"] + facts["decode_tokens"]
        for step in map(json.loads, next(folder.glob("scheduler-*")).read_text().splitlines()):
            gaps_ms += [step["token_gap_us"] / 1000] * step["streams"]
        kill(folder, rng)
        prune_what_is_rolled_up(folder, rng)
        for period_s in (HOUR_S, DAY_S)[: rng.randint(0, 2)]:
            before = shutil.copytree(folder, tmp_path / "before")
            coarsen(folder, period_s)
            # Killed between writing the merged file and deleting its parts.
            for path in before.glob("rollups-*") if rng.random() < 0.5 else ():
                shutil.copy(path, folder)
            shutil.rmtree(before)

    totals = RollupSums(History([str(tmp_path)]).select(Selection(since="2020-01-01")).rollups)
    batches = all_batches(
        each
        for forwards in totals.forwards.values()
        for phase in forwards.phases.values()
        for each in phase.sizes.values()
    )
    assert batches.forwards == len(true_ms)
    assert batches.prefill_tokens + batches.decode_tokens == tokens
    assert totals.steps.token_gaps.count == len(gaps_ms)
    for quantile in (0.01, 0.5, 0.9, 0.99):
        for sketch, true in ((batches.times, true_ms), (totals.steps.token_gaps, gaps_ms)):
            assert sketch.quantile_ms(quantile) == pytest.approx(np.quantile(true, quantile), 0.02)


def kill(folder, rng):
    """Each process's last rollups were never written, and the one before may be torn."""
    for path in folder.glob("rollups-*"):
        data = path.read_bytes()
        path.write_bytes(data[: rng.choice((len(data), rng.randint(0, len(data))))])


def prune_what_is_rolled_up(folder, rng):
    """Cut the raw rows into numbered files, as a server does, and delete the oldest."""
    for series in (layout.RECORDS, layout.SCHEDULER):
        for path in layout.series_files(folder, series):
            saved = folder / path.name.replace(series, layout.ROLLUPS)
            whole = [line for line in saved.read_text().splitlines() if line.endswith('"}')]
            lasts = [r["last"] for r in map(json.loads, whole) if r["series"] == series]
            lines, size = path.read_bytes().splitlines(keepends=True), rng.randint(5, 40)
            path.unlink()
            for number in range(
                rng.randint(0, 1 + max(lasts, default=-1)) // size, 1 + len(lines) // size
            ):
                packed = gzip.compress(b"".join(lines[number * size : (number + 1) * size]))
                path.with_suffix(f".{number + 1:06d}.jsonl.gz").write_bytes(packed)


def test_the_summary_from_rollups_has_the_keys_and_figures_of_that_from_raw_records(tmp_path):
    folder = Replica(ranks=2).write(tmp_path, TEN_MINUTES, raw=True)
    exact = summary(folder)
    drop_raw(folder)
    coarse = summary(folder)
    assert exact["rollups"] is None
    assert coarse["rollups"]["reason"] == "pruned"
    assert coarse.keys() == exact.keys()
    for key in ("records", "runs", "gpus"):
        assert coarse[key] == exact[key]
    assert coarse["scheduler"].pop("limit") == exact["scheduler"].pop("limit")
    for key in ("inter_token", "first_token", "scheduler"):
        assert coarse[key] == pytest.approx(exact[key], rel=0.02)
    for phase, row in exact["phases"].items():
        assert coarse["phases"][phase] | {"sample_gap_ms": 0.002} == pytest.approx(row, rel=0.02)
    for key in ("batch_sizes", "ranks", "regions"):
        assert len(coarse[key]) == len(exact[key])
        for row, true in zip(coarse[key], exact[key], strict=True):
            for name, value in true.items():
                assert row[name] == (pytest.approx(value, 0.02) if type(value) is float else value)
    assert (
        summary(folder, "--rank", 1, "--phase", "mixed")["records"]
        == exact["phases"]["mixed"]["steps"]
    )
    assert "No record matches" in command("summary", folder, "--rank", 5, status=2).stderr


def test_raw_records_answer_for_a_period_that_they_still_hold(tmp_path):
    folder = Replica().write(tmp_path, TEN_MINUTES, raw=True)
    rewrite(next(folder.glob("records-*")), lambda lines: lines[200:])
    assert summary(folder, "--since", "90s")["rollups"] is None
    whole = summary(folder)
    assert whole["records"] == 300
    assert any("latest raw records alone" in note for note in whole["notes"])
    cut = summary(folder, "--since", iso_time(MONDAY_US + MINUTE_US + 100_000))
    assert cut["records"] == 270
    assert "whole minutes" in cut["rollups"]["text"]


def test_rollups_answer_when_raw_records_are_too_many(tmp_path, monkeypatch):
    folder = Replica().write(tmp_path, TEN_MINUTES, raw=True)
    monkeypatch.setattr(history, "MAX_RAW_RECORDS", 100)
    assert summary(folder)["rollups"]["reason"] == "long"
    assert summary(folder, "--since", "90s")["rollups"] is None


def test_a_folder_given_with_its_copy_and_its_log_counts_once(tmp_path):
    folder = Replica().write(tmp_path, TEN_MINUTES, raw=True)
    log = shutil.copy(next(folder.glob("records-*")), tmp_path / "copy.jsonl")
    drop_raw(folder)
    assert summary(folder, shutil.copytree(folder, tmp_path / "kept"), log)["records"] == 300


DAMAGE = {
    "cut, and joined to the next": lambda line: line[:200],
    "one digit changed": lambda line: line.replace(b'"sizes":{"', b'"sizes":{"1', 1),
    "zeros": lambda line: bytes(len(line) - 1) + b"\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_rollup_loses_only_its_own_period_and_says_so(damage, tmp_path):
    folder = Replica().write(tmp_path, TEN_MINUTES, raw=True)

    def spoil(lines):
        fourth = [line for line in lines if b'"series":"records"' in line][3]
        return [DAMAGE[damage](line) if line is fourth else line for line in lines]

    rewrite(folder / "rollups-pod-0-90.jsonl", spoil)
    rewrite(next(folder.glob("records-*")), lambda lines: lines[10:])
    with_raw = summary(folder)
    assert with_raw["records"] == 300
    assert any("Torn or damaged rollups" in note for note in with_raw["notes"])
    drop_raw(folder)
    for _ in ("as it is", "once merged into hours"):
        without = summary(folder)
        assert without["records"] == 270
        (lost,) = without["lost"]
        assert (lost["rows"], without["healthy"]) == ({"records": 30}, None)
        assert (lost["start"][11:19], lost["end"][11:19]) == ("00:02:00", "00:04:00")
        coarsen(folder, HOUR_S)


def test_rollups_of_a_later_release_are_neither_read_nor_rewritten(tmp_path):
    folder = Replica().write(tmp_path, TEN_MINUTES, raw=True)
    path = folder / "rollups-pod-0-90.jsonl"
    path.write_bytes(
        newer := path.read_bytes().replace(b'"format_version":1', b'"format_version":2')
    )
    coarsen(folder, HOUR_S)
    assert path.read_bytes() == newer
    result = summary(folder)
    assert result["records"] == 300
    assert any("newer than this vllm-probe" in note for note in result["notes"])


def test_a_merged_file_keeps_the_time_of_its_last_write(tmp_path):
    folder = Replica().write(tmp_path, TEN_MINUTES)
    for path in folder.glob("rollups-*"):
        os.utime(path, (written := round(time.time()) - 90_000, written))
    coarsen(folder, HOUR_S)
    assert {path.stat().st_mtime for path in folder.glob("rollups-*.3600s-*")} == {written}


def test_the_worst_step_outlives_its_record_with_its_cause(tmp_path):
    at_us = TEN_MINUTES[130]
    replica = Replica(slow=slower("layer.mlp", 200, at_us, at_us + 1))
    folder = replica.write(tmp_path, TEN_MINUTES)
    coarsen(folder, DAY_S)
    (worst,) = summary(folder)["slowest"]
    assert (worst["step"], worst["time_unix_us"], worst["region"]) == (130, at_us, "layer.mlp")
    text = command("why", folder, "--at", iso_time(at_us)).stdout
    assert "feed-forward (MLP)" in text
    assert "coarser" in text


@pytest.mark.parametrize("name", ["trace", "export"])
def test_commands_that_need_raw_records_say_what_has_been_pruned(name, tmp_path):
    folder = Replica().write(tmp_path, TEN_MINUTES, raw=True)
    rewrite(next(folder.glob("records-*")), lambda lines: lines[200:])
    assert "have been pruned" in command(name, folder, "-o", tmp_path / "out").stderr
    refusal = command(name, folder, "--until", "8m", "-o", tmp_path / "out", status=2).stderr
    assert "have been pruned" in refusal


def test_a_forward_is_slow_against_its_own_contexts_and_not_against_its_tokens(tmp_path):
    long_us, slow_us = TEN_MINUTES[250], TEN_MINUTES[280]
    replica = Replica(
        traffic=lambda at_us: Traffic(context=60_000 if at_us == long_us else 1500),
        slow=slower(None, 4, slow_us, slow_us + 1),
    )
    result = summary(replica.write(tmp_path, TEN_MINUTES))
    assert [row["time_unix_us"] for row in result["slowest"]] == [slow_us]
    assert result["slow_steps"]["count"] == 1
    assert result["phases"]["decode"]["max_ms"] > result["slowest"][0]["forward_ms"]
