"""Deaths, lost data, freezes and copied files, in every command that gives a verdict."""

import html
import json
import os
import re
import shutil

import msgspec
import pytest

from tests.rig import read_series
from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.replica_model import MINUTE_US, MONDAY_US, Replica, bursts, slower
from tests.unit.analysis.workload import (
    RUN,
    START_US,
    command,
    log_line,
    stall,
    summary,
    write_jsonl,
)
from vllm_probe.analysis.read.paths import Inputs
from vllm_probe.analysis.read.rollups import completed
from vllm_probe.formats import layout
from vllm_probe.formats.delivery import Delivery
from vllm_probe.formats.heartbeat import HeartbeatWriter
from vllm_probe.formats.rollup import encode_line
from vllm_probe.wording import iso_time

LATER_RUN = "20260102T030407Z-0000beef"
API_SERVER = {"role": "api_server", "host": "node-a", "pid": 1, "started_unix_us": START_US}
LONG = {"requests": 1800, "per_second": 6}


def as_json(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status).stdout)


def beat(folder, seconds, *, original=True):
    """Leave the last heartbeat of a server with no stop mark, so long after its start."""
    writer, path = HeartbeatWriter(), folder / layout.HEARTBEAT
    writer.beat(folder, folder.name, "node-a")
    writer.close()
    time_us = START_US + round(seconds * 1e6)
    fields = {"time_unix_us": time_us} | ({} if original else {"lock_id": "another host's"})
    write_jsonl(path, [json.loads(path.read_text()) | fields])
    os.utime(path, (time_us / 1e6,) * 2)
    worker = API_SERVER | {"role": "worker", "pid": 90, "tp_rank": 0}
    for process in (API_SERVER, worker):
        state = {"run": folder.name, "time_unix_us": time_us, "process": process}
        write_jsonl(folder / f"state-node-a-{process['pid']}.json", [state])
    return folder


def roll_up(folder, *, prune=True):
    rollups = completed(Inputs([folder]), folder, {})
    (folder / "rollups-node-a-90.jsonl").write_bytes(b"".join(map(encode_line, rollups)))
    for series in layout.SERIES if prune else ():
        for path in layout.series_files(folder, series):
            path.unlink()
    return folder


def rewrite(folder, series, change):
    for path in layout.series_files(folder, series):
        write_jsonl(path, change([json.loads(line) for line in path.read_text().splitlines()]))


@pytest.fixture
def healthy(tmp_path):
    return planted.simulate(tmp_path / "healthy", seed=1).folder


class TestDeath:
    @pytest.fixture
    def killed(self, tmp_path):
        return beat(planted.simulate(tmp_path / "pod").folder, 6)

    @pytest.mark.parametrize("pruned", [False, True])
    def test_a_kill_comes_first_everywhere(self, killed, healthy, pruned):
        roll_up(killed, prune=pruned)
        found = summary(killed)
        assert (found["healthy"], found["findings"][0]["kind"]) == (False, "crash")
        assert command("top", killed).stdout.startswith("The server failed")
        gate = command("compare", healthy, killed, "--fail-above", 50, status=1)
        assert gate.stdout.startswith("New run: The server failed")
        assert command("stalls", killed, "--allow", "x=0", status=2).stdout.startswith(
            "The server f"
        )

    def test_a_replica_that_died_hours_ago_comes_first(self, killed, tmp_path):
        for number in range(3):
            planted.simulate(tmp_path / f"live-{number}", run=f"{RUN[:-1]}{number}", seed=number)
        fleet = as_json("fleet", tmp_path)
        assert fleet["verdict"].startswith("pod failed.")
        assert [row["name"] for row in fleet["failures"]] == ["pod"]

    def test_a_replica_of_another_host_that_fell_silent(self, tmp_path):
        for number, seconds in enumerate((7200, 7230, 6)):
            served = planted.simulate(tmp_path / f"pod-{number}", run=f"{RUN[:-1]}{number}")
            beat(served.folder, seconds, original=False)
        assert as_json("fleet", tmp_path)["verdict"].startswith("pod-2 went silent before")

    def test_a_period_before_the_kill_is_judged_by_itself(self, killed):
        assert summary(killed, "--until", iso_time(START_US + 3_000_000))["healthy"] is True

    def test_a_restart_hides_the_death_only_after_an_hour(self, killed):
        later = planted.simulate(killed.parent, run=LATER_RUN).folder
        write_jsonl(
            later / "launch.json", [{**read_launch(later), "created_at": "2026-01-02T03:05:00Z"}]
        )
        write_jsonl(later / layout.STOPPING, [{"time_unix_us": START_US + 10**10, "pid": 1}])
        beat(later, 600)
        assert summary(killed.parent)["findings"][0]["kind"] == "restarted"
        assert as_json("fleet", killed.parent)["failures"][0]["outcome"] == "restarted"
        assert summary(later)["healthy"] is True
        beat(later, 4000)
        assert summary(killed.parent)["healthy"] is True

    def test_a_copy_that_ends_with_no_stop_is_not_called_healthy(self, healthy):
        found = summary(beat(healthy, 6, original=False))
        assert (found["healthy"], found["unknown_after"]) == (None, iso_time(START_US + 6_000_000))

    def test_a_log_that_reports_a_failure(self, healthy, tmp_path):
        lines = list(map(log_line, read_series(healthy, layout.RECORDS)))
        hang = '[VLLM_PROBE_FAILURE] {"event": "hang", "kind": "hang", "rank": 0, "error": ""}'
        (tmp_path / "log").write_text("\n".join([*lines, hang, ""]))
        assert summary(tmp_path / "log")["findings"][0]["kind"] == "crash"
        assert as_json("fleet", tmp_path / "log")["verdict"].startswith("log failed.")
        with (tmp_path / "log").open("a") as log:
            log.write('[VLLM_PROBE_FAILURE] {"event": "finished"}\n')
        assert summary(tmp_path / "log")["failures"] == []


def read_launch(folder):
    return json.loads((folder / layout.LAUNCH).read_text())


def test_every_server_that_runs_in_a_directory_is_read(tmp_path):
    beat(planted.simulate(tmp_path, **planted.FEW_BLOCKS).folder, 60, original=False)
    beat(planted.simulate(tmp_path, run=LATER_RUN).folder, 60, original=False)
    found = summary(tmp_path)
    assert (found["runs"], found["findings"][0]["kind"]) == (2, "preemption")


class TestLostData:
    FIRST_US, LAST_US = START_US + 100 * 10**6, START_US + 170 * 10**6

    @pytest.fixture(scope="class")
    @classmethod
    def whole(cls, tmp_path_factory):
        return planted.simulate(tmp_path_factory.mktemp("whole"), **LONG).folder

    @pytest.fixture
    def holed(self, whole, tmp_path):
        folder, losses = shutil.copytree(whole, tmp_path / "holed" / RUN), []

        def kept(rows):
            timed = ((row, row.get("metadata", row)["time_unix_us"]) for row in rows)
            return [row for row, at_us in timed if not self.FIRST_US < at_us < self.LAST_US]

        for series in (layout.RECORDS, layout.SCHEDULER):
            rows = read_series(folder, series)
            loss = {"series": series, "rows": len(rows) - len(kept(rows)), "reason": "disk_full"}
            losses.append(loss | {"first_us": self.FIRST_US, "last_us": self.LAST_US})
            rewrite(folder, series, kept)
        write_jsonl(folder / "lost-node-a-90.json", [{"losses": losses}])
        return folder

    @pytest.mark.parametrize("pruned", [False, True])
    def test_it_is_named_left_out_of_rates_and_fails_the_gates(self, whole, holed, pruned):
        found = summary(roll_up(holed) if pruned else holed)
        (lost,) = found["lost"]
        assert (lost["start"], lost["end"]) == (iso_time(self.FIRST_US), iso_time(self.LAST_US))
        assert (found["healthy"], found["findings"][0]["kind"]) == (None, "lost_data")
        rate = summary(whole)["output_tokens_per_second"]
        assert found["output_tokens_per_second"] == pytest.approx(rate, rel=0.05)
        for sides in ((whole, holed), (holed, whole)):
            assert "missing" in command("compare", *sides, "--fail-above", 50, status=2).stderr
        command("stalls", holed, "--allow", "none=0", status=2)
        assert any(lost["text"] in note for note in as_json("fleet", holed)["notes"])

    def test_an_export_names_it(self, holed, tmp_path):
        assert (
            "Data was lost for 70.0 s" in command("export", holed, "-o", tmp_path / "a.csv").stderr
        )

    def test_another_period_is_whole(self, holed):
        since = "--since", iso_time(self.LAST_US + 10**6)
        assert summary(holed, *since)["lost"] == []
        command("stalls", holed, *since, "--allow", "none=0")
        assert (
            "Data was lost" in command("why", holed, "--at", iso_time(self.FIRST_US + 10**7)).stdout
        )

    def test_a_damaged_file_of_losses_is_no_all_clear(self, healthy):
        (healthy / "lost-node-a-90.json").write_text('{"losses": [{"series": "rec')
        found = summary(healthy)
        assert (found["lost"][0]["reason"], found["healthy"]) == ("unreadable", None)

    def test_a_damaged_file_of_losses_hides_no_other_period(self, holed):
        (holed / "lost-node-a-1.json").write_text('{"losses": [{"series": "rec')
        dropped = {"name": "dropped_total", "labels": ["records"], "value": 672}
        state = {"run": RUN, "time_unix_us": self.LAST_US + 10**7, "process": API_SERVER}
        write_jsonl(holed / "state-node-a-1.json", [state | {"metrics": [dropped]}])
        assert [(lost["reason"], lost["start"]) for lost in summary(holed)["lost"]] == [
            ("unreadable", None),
            ("disk_full", iso_time(self.FIRST_US)),
        ]

    def test_release_0_1_has_only_a_count_and_so_no_rate(self, healthy):
        dropped = {"name": "dropped_total", "labels": ["records"], "value": 672}
        state = {"run": RUN, "time_unix_us": START_US + 10**8, "process": API_SERVER}
        write_jsonl(healthy / "state-node-a-1.json", [state | {"metrics": [dropped]}])
        found = summary(healthy)
        assert (found["lost"][0]["rows"], found["healthy"]) == ({"records": 672}, None)
        assert found["output_tokens_per_second"] is None


def test_a_gate_on_nothing_cannot_judge(tmp_path):
    (tmp_path / "empty.log").touch()
    (tmp_path / RUN).mkdir()
    for path in ("empty.log", RUN):
        refused = command("stalls", tmp_path / path, "--allow", "none=0", status=2)
        assert "nothing to judge" in refused.stderr


def test_a_suspension_between_forwards_is_a_stall(tmp_path):
    folder = planted.simulate(tmp_path, pause=("suspended", 2.0, 6.0)).folder
    (row,) = as_json("stalls", folder, "--allow", "none=0", status=1)["rows"]
    assert (row["count"], row["max_seconds"]) == (1, pytest.approx(6, rel=0.1))


@pytest.mark.parametrize("pruned", [False, True])
def test_files_beside_their_copies_count_once(healthy, pruned):
    keys = "records", "inter_token", "first_token", "output_tokens_per_second", "delays"
    if pruned:
        roll_up(healthy, prune=False)
        rewrite(healthy, layout.RECORDS, lambda rows: rows[10:])
        rollups = healthy / "rollups-node-a-90.jsonl"
        # The scheduler's rollups are then made again from its raw rows.
        lines = rollups.read_text().splitlines(keepends=True)
        rollups.write_text("".join(line for line in lines if '"series":"records"' in line))
    once = summary(healthy)
    for path in list(healthy.glob("*.jsonl")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    twice = summary(healthy)
    assert bool(twice["rollups"]) == pruned
    assert [twice[key] for key in keys] == [once[key] for key in keys]


@pytest.mark.parametrize(
    ("knobs", "kind"),
    [
        ({}, None),
        ({"pause": ("gap", 150.0, 1.5)}, "gap"),
        ({"pause": ("forward", 150.0, 1.5)}, "slow_forward"),
        ({"pause": ("suspended", 150.0, 1.5)}, "gap"),
        (
            {"long_every": 900, "long_tokens": 30_000, "max_num_batched_tokens": 32_768},
            "prefill_interference",
        ),
    ],
)
def test_rollups_name_one_freeze_in_a_long_run(tmp_path, knobs, kind):
    found = summary(roll_up(planted.simulate(tmp_path, **LONG, **knobs).folder))
    assert next((each["kind"] for each in found["findings"] if each["problem"]), None) == kind


@pytest.mark.parametrize("factor", [1, 1.5])
def test_rollups_name_a_rank_that_was_late_for_most_of_the_period(tmp_path, factor):
    slow = slower("layer.mlp", factor, until_us=MONDAY_US + 50 * MINUTE_US, rank=1)
    times_us = bursts(MONDAY_US, MONDAY_US + 60 * MINUTE_US, MINUTE_US, 20)
    found = summary(Replica(ranks=2, slow=slow).write(tmp_path, times_us))
    assert ("late_rank" in [each["kind"] for each in found["findings"]]) == (factor > 1)


def test_rollups_give_no_rate_across_a_set_clock(tmp_path):
    folder = planted.simulate(tmp_path, **LONG).folder

    def set_forward(rows):
        for facts in (row.get("metadata", row) for row in rows):
            facts["time_unix_us"] += 3600 * 10**6 * (facts["time_unix_us"] > START_US + 10**8)
        return rows

    for series in layout.SERIES:
        rewrite(folder, series, set_forward)
    found = summary(roll_up(folder))
    assert (found["output_tokens_per_second"], found["tokens_per_second"]) == (None, None)


class TestFrozenApiServer:
    """It hands nothing on for 3 s, and then all that has piled up at once."""

    FIRST_US, LAST_US = 2_000_000, 5_000_000

    @pytest.fixture
    def served(self, tmp_path):
        served = planted.simulate(tmp_path)
        rows, previous_us = [], 0
        for step in read_series(served.folder, layout.SCHEDULER):
            end_us = step["time_unix_us"] + step["elapsed_us"] - START_US
            late_us = self.sent_us(end_us) - end_us
            outputs = step["streams"] + len(step.get("first_tokens_us", ()))
            if outputs and (late_us or previous_us):
                times_us = START_US + end_us, planted.BOOT_US + end_us
                rows.append(Delivery(RUN, 0, *times_us, late_us, previous_us, outputs))
                previous_us = late_us
        write_jsonl(served.folder / "deliveries-node-a-1.jsonl", msgspec.to_builtins(rows))
        for request in served.requests:
            request.chunks_us = list(map(self.sent_us, request.chunks_us))
        return served

    def sent_us(self, ready_us):
        return self.LAST_US if self.FIRST_US <= ready_us < self.LAST_US else ready_us

    @pytest.mark.parametrize(("name", "share"), [("p50_ms", 0.5), ("p99_ms", 0.99), ("max_ms", 1)])
    def test_the_latency_is_what_clients_got(self, served, name, share):
        found = summary(served.folder)
        assert found["inter_token"][name] == pytest.approx(served.inter_token_ms(share), abs=0.01)
        assert found["first_token"][name] == pytest.approx(served.first_token_ms(share), abs=0.01)
        assert found["findings"][0]["kind"] == "api_server"

    def test_why_has_the_whole_time(self, served):
        request = max(served.requests, key=lambda request: request.total_ms)
        (found,) = as_json("why", served.folder, "--request", request.id)["requests"]
        assert found["total_ms"] == pytest.approx(request.total_ms, abs=0.01)
        assert sum(found["parts_ms"].values()) == pytest.approx(found["total_ms"], abs=0.01)
        assert found["main_cause"] == "other"

    def test_why_at_a_moment_has_the_requests_that_the_engine_had_ended(self, served):
        hold = stall("event_loop", time_unix_us=START_US + self.FIRST_US, seconds=3)
        write_jsonl(served.folder / "stalls-node-a-1.jsonl", [hold])
        found = as_json("why", served.folder, "--at", iso_time(START_US + 4_900_000))["requests"]
        waiting = [r for r in served.requests if r.arrival_us <= 4_900_000 <= r.chunks_us[-1]]
        assert len(found) == len(waiting)

    def test_the_page_plots_it(self, served, tmp_path):
        command("report", served.folder, "-o", tmp_path / "page.html")
        figures = re.findall("data-figure='(.*?)'", (tmp_path / "page.html").read_text())
        tips = "\n".join(
            " ".join(figure["lines"][line] for line in tip)
            for figure in (json.loads(html.unescape(each)) for each in figures)
            for trace in figure["data"]
            for tip in trace["customdata"]
        )
        for wait in ("3.00 s between tokens", r"2\.\d+ s to the first token"):
            assert re.search(rf"{wait} From [\d:.]+ UTC Cause: a wait in the API server", tips)

    def test_rollups_keep_it(self, served):
        found = summary(roll_up(served.folder))
        assert found["inter_token"]["max_ms"] == pytest.approx(served.inter_token_ms(1), rel=0.03)
        assert found["findings"][0]["kind"] == "api_server"
