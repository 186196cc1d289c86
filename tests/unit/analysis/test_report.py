import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import page_checks
from tests.page_checks import opened
from tests.unit.analysis.engine_model import FEW_BLOCKS, simulate
from tests.unit.analysis.kernels import annotation, decoding, forward
from tests.unit.analysis.workload import (
    RUN,
    START_US,
    as_older_tools_wrote,
    command,
    log_line,
    serve,
    stall,
    summary,
    write_jsonl,
    write_launch,
    write_lines,
)
from tests.unit.vllm_stats import made_up
from vllm_probe.analysis.render.html.dot_causes import cause_looks
from vllm_probe.causes import CAUSES
from vllm_probe.ledger.request_parts import SUMS
from vllm_probe.wording import STEP_CAUSES, duration, iso_time, time_of_day

SAVED = Path(__file__).parents[2] / "fixtures/formats/v1"
ODD = "'\"></script><a href=x>y</a><img src=x>"


@pytest.fixture(scope="module")
def browser():
    with page_checks.chromium() as chromium:
        yield chromium


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of a PATH."""
    with ExitStack() as stack:

        def show(path, *options, width=1280):
            command("report", path, *options, "-o", tmp_path / "report.html")
            return stack.enter_context(opened(browser, tmp_path / "report.html", width))

        yield show


def plotted(page, section):
    return page.evaluate(f"document.querySelector('#{section} .chart').data")


def test_the_page_plots_latency_against_load_with_todays_and_the_targets(show, tmp_path):
    folder = simulate(tmp_path, max_num_seqs=8).folder
    page = show(folder, "--slo", "ttft:50,tpot:20")
    first_token, _ = plotted(page, "load")
    today, *targets = page.evaluate("document.querySelector('#load .chart').layout.shapes")
    assert today["x0"] == pytest.approx(12, rel=0.25)
    assert [line["y0"] for line in targets] == [50, 20]
    assert first_token["y"][0] < 50 < first_token["y"][-1]


def test_the_page_shows_every_part_of_a_troubled_launch(show, tmp_path):
    def plant(step):
        step.ms[1]["layer.mlp"] += 4
        step.ms[0]["step.execute"] += 90 * (step.number == 55)
        step.gc_ms[0] = 90 * (step.number == 55)

    records = serve(200, ranks=2, batches=(8, 16), prefill_every=10, plant=plant)
    folder = write_launch(tmp_path, records, flags={"model": "org/model"})
    holds = [stall("event_loop", where="auth.py:7", stack=[name]) for name in "ab"]
    write_jsonl(folder / "stalls-a-1.jsonl", holds)
    error = {"type": "OutOfMemoryError", "message": "CUDA out of memory.", "kind": "oom"}
    bundle = {"format_version": 1, "created_at": "2026-01-02T03:04:09Z", "error": error}
    write_jsonl(folder / "crash_20260102T030409Z_00000000.crash", [bundle])
    size = {"bytes": 2**24, "latency_us": 9, "busbw_gb_per_sec": 50, "status": "MAJOR"}
    check = {"source": "server", "status": "MAJOR", "reason": "Too slow.", "world_size": 2}
    write_jsonl(folder / "all-reduce-dp0-pp0.json", [check | {"sizes": [size]}])

    page = show(tmp_path)
    assert page.inner_text("h1") == "org/model"
    assert "memory" in page.inner_text("#verdict.failed")
    assert page.inner_text("body").count("CUDA out of memory") == 1
    findings = page.locator(".finding.problem").all_inner_texts()
    assert "Too slow." in "".join(findings)
    assert "Rank 1 is late: the others wait 4.00 ms" in "".join(findings)
    assert page.locator("#forwards .point").count() >= 200
    assert [(t["x"], t["y"]) for t in plotted(page, "batch-size")] == [
        ([8, 16], [14, 15]),
        ([256], [45]),
    ]
    assert plotted(page, "regions")[0]["y"][0] == "layer.mlp"
    assert plotted(page, "ranks")[0]["x"] == [-4, 4]
    assert plotted(page, "all-reduce")[0]["y"] == [50]
    assert "garbage collection took 90.0 ms" in page.inner_text("#slowest")
    assert page.locator("#stalls td").all_inner_texts()[2:5] == ["auth.py:7", "2", "0.600"]
    assert "oom" in page.inner_text("#crashes")
    assert str(tmp_path) not in page.inner_text("body")
    page_checks.check_layout(page, 390)
    assert sorted(page.locator("#ranks .ytick").all_text_contents()) == ["TP0", "TP1"]


@pytest.mark.parametrize("name", ["preempted", "out_of_memory"])
def test_a_real_run_s_page_works_by_touch_and_keys_at_every_width(browser, tmp_path, name):
    command("report", SAVED / name, "-o", tmp_path / "report.html")
    page_checks.check_in(browser, tmp_path / "report.html")


@pytest.fixture(scope="module")
def busy(browser, tmp_path_factory):
    """A run with long prompts, targets and two groups, and its page."""
    directory = tmp_path_factory.mktemp("busy")
    folder = simulate(
        directory,
        requests=120,
        long_every=15,
        tenant=lambda number, request: "b" if number % 4 == 0 else f"`a`{ODD}",
        settings={"BI100_PROFILE_GROUP_HEADER": "x-tenant", "BI100_PROFILE_SLO": "ttft:200"},
    ).folder
    command("report", folder, "-o", directory / "report.html")
    with opened(browser, directory / "report.html", 1280) as page:
        yield summary(folder), page


def rows(page, section):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"#{section} tbody tr").evaluate_all(cells)


def test_a_spike_gives_its_time_batch_and_cause(busy):
    result, page = busy
    step = result["longest_steps"][0]
    assert page.inner_text("#verdict.problem") == "New prompts hold up other requests' tokens."
    assert page.locator(".tile span").first.inner_text() == "p50 between tokens"
    for chart in ("#between-tokens", "#forwards"):
        page.mouse.move(*page_checks.highest_dot(page, chart))
        tip = page.inner_text("#tooltip")
        assert f"{time_of_day(step['time_unix_us'])} UTC" in tip
        assert f"a prefill of {step['held_tokens']:,} tokens" in tip
        assert "Cause: a prefill" in tip
    longest = [time_of_day(step["time_unix_us"]) for step in result["longest_steps"]]
    assert [row[0] for row in rows(page, "slowest")] == longest


def test_targets_and_groups_are_shown_and_a_group_s_name_stays_text(busy):
    result, page = busy
    assert f"of {result['slo']['requests']} requests met" in page.inner_text("#targets")
    missed = [int(row[1]) for row in rows(page, "targets")]
    assert missed == list(result["slo"]["missed_by_cause"].values()) != []
    assert [row[1] for row in rows(page, "groups")] == [g["name"] for g in result["groups"]]
    assert f"`a`{ODD}" in page.inner_text("#findings")
    assert page.locator("main a, main img").count() == 0


def test_the_timelines_zoom_together_to_more_detail_and_keep_their_axes(busy):
    _, page = busy
    drawn, (start, end) = plotted(page, "timeline")[0]["x"], page_checks.shown_period(page)
    page.locator("#forwards").scroll_into_view_if_needed()
    box = page.locator("#forwards").bounding_box()
    page.mouse.move(box["x"] + 500, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 50)
    page.mouse.up()
    first, last = page_checks.shown_period(page)
    assert (last - first) / (end - start) == pytest.approx(0.1, rel=0.1)
    assert len(plotted(page, "timeline")[0]["x"]) > 2 * sum(first <= x <= last for x in drawn) > 0
    for name in ["in"] * 5 + ["later"] * 2:
        page.locator(f"#zoom [name={name}]").dispatch_event("click")
    assert page.locator("#first-token .point").count() == 0
    assert page.locator("#first-token .xtick").count() > 1
    assert page.locator("#first-token .ytick").count() > 1
    page.click("#zoom [name=whole]")
    assert page_checks.shown_period(page) == (start, end)


def test_a_collection_s_spike_has_the_finding_s_cause_rank_and_time(show, tmp_path):
    def plant(step):
        ms = 300 * (step.number == 55) + 150 * (step.number > 60 and step.number % 5 == 0)
        step.ms[2]["step.execute"] += ms
        step.gc_ms[2] = ms

    folder = write_launch(tmp_path, serve(200, ranks=4, plant=plant))
    page = show(folder)
    cause = "garbage collection took 300.0 ms on rank 2"
    finding = page.locator(".finding", has_text=cause).inner_text()
    for chart in ("#between-tokens", "#forwards"):
        page.mouse.move(*page_checks.highest_dot(page, chart))
        tip = page.inner_text("#tooltip")
        assert cause in tip
        assert tip.count("rank") == 1
        assert tip.split("From ")[1][:12] in finding
    spikes = [trace for trace in plotted(page, "timeline") if max(trace["y"], default=0) > 100]
    assert [trace["name"] for trace in spikes] == ["garbage collection"]


def test_no_two_causes_look_alike():
    looks = cause_looks({*CAUSES, *STEP_CAUSES} - {"host_contention", "prefill_interference"})
    assert len({(look.colour, look.symbol) for look in looks.values()}) == len(looks) > 20


def test_the_slowest_requests_have_the_parts_and_causes_that_why_gives(show, tmp_path):
    served = simulate(tmp_path, requests=30, held_loop=(1.0, 2.0), **FEW_BLOCKS)
    at_us = START_US + 1_500_000
    answer = json.loads(command("why", served.folder, "--at", iso_time(at_us), "--json").stdout)
    expected, page = answer["requests"][0], show(served.folder)
    shown = page.locator(".request", has_text=f"from {expected['arrived'][11:-1]}")
    assert duration(expected["total_ms"]) in shown.inner_text()
    assert SUMS[expected["main_cause"]] in shown.inner_text()
    widths = shown.locator(".bar i").evaluate_all(
        "parts => parts.map(part => [part.dataset.part, part.getBoundingClientRect().width])"
    )
    shares = {name: ms / expected["total_ms"] for name, ms in expected["parts_ms"].items() if ms}
    whole = sum(width for _, width in widths)
    assert {name: width / whole for name, width in widths} == pytest.approx(shares, abs=0.002)
    shown.locator("button").click()
    (band,) = page.evaluate("forwards.layout.shapes")
    assert 1000 * (band["x1"] - band["x0"]) == pytest.approx(expected["total_ms"], abs=0.2)
    first_us = served.engines[0].rows[0].time_unix_us
    assert iso_time(first_us + round(1e6 * band["x0"]))[:-3] == expected["arrived"][:-3]


def test_rollups_say_what_they_lack_and_do_not_deny_their_ranks(show):
    page = show(SAVED / "rollups", width=390)
    assert "TP1" in page.inner_text("#ranks")
    assert "no two ranks" not in page.inner_text("#ranks")
    assert "No request of this period is left" in page.inner_text("#requests")
    page_checks.check_layout(page, 390)


def test_a_request_whose_steps_were_pruned_has_its_time_and_no_cause(show, tmp_path):
    (folder,) = shutil.copytree(SAVED / "out_of_memory", tmp_path / "a").glob("2*")
    (scheduler,) = folder.glob("scheduler-*")
    scheduler.write_text("".join(scheduler.read_text().splitlines(keepends=True)[10:]))
    page = show(folder)
    assert "rollups" in page.inner_text("header")
    requests = page.locator(".request")
    assert requests.first.inner_text().startswith("657 ms")
    assert "not known" in requests.first.inner_text()
    assert requests.first.locator(".bar i").count() == 0
    assert requests.last.locator(".bar i").count() > 0


def test_a_bundle_alone_does_not_deny_the_steps_that_it_names(show):
    page = show(next(SAVED.glob("out_of_memory/*/*.crash")))
    assert "step 25, prefill, 1 request," in page.inner_text("#crashes")
    assert "its launch folder has them" in page.inner_text("header")


def test_the_queue_and_the_kv_cache_are_plotted_beside_the_waits(show, tmp_path):
    served = simulate(tmp_path, **FEW_BLOCKS)
    state, page = summary(served.folder)["scheduler"], show(served.folder)
    _, waiting, kv_usage = page.evaluate("document.getElementById('queue').data")
    assert max(waiting["y"]) == state["max_waiting"]
    assert max(kv_usage["y"]) == state["max_kv_usage"]
    assert "a preemption" in page.locator("#timeline .key").first.inner_text()


def test_a_healthy_run_stays_green_beside_a_short_hold_and_follows_the_theme(show, tmp_path):
    folder = simulate(tmp_path).folder
    write_jsonl(folder / "stalls-a-1.jsonl", [stall("event_loop", seconds=0.12)])
    page = show(folder, "--since", "1h")
    assert page.inner_text("#verdict.healthy").startswith("Healthy")
    assert page.locator(".problem, .failed").count() == 0
    assert "--since 1h" in page.inner_text("#selection")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => forwards.layout.paper_bgcolor === '#171e27'")


def crash(folder):
    error = {"type": "KeyError", "message": "7", "kind": "unknown", "traceback": ["a.py:3 in f"]}
    batch = {"step": 9, "time_unix_us": 1, "phase": "mixed", "requests": 4, "prefill_tokens": 700}
    batch["decode_tokens"] = 3
    bundle = {"format_version": 1, "created_at": "2026-01-02T03:04:09Z", "error": error}
    write_jsonl(folder / "crash_20260102T030409Z_00000000.crash", [bundle | {"in_flight": batch}])


def test_a_crash_shows_after_a_restart_with_its_time_batch_and_stack(show, tmp_path):
    crashed = simulate(tmp_path, requests=5).folder
    crash(crashed)
    simulate(tmp_path, run="20260102T040405Z-0123abcd")
    page = show(tmp_path)
    assert page.inner_text("#verdict h2").startswith("An earlier launch failed")
    for fact in (crashed.name, "2026-01-02 03:04:09 UTC", "700", "a.py:3 in f"):
        assert fact in page.inner_text("#crashes")
    assert str(tmp_path) not in page.inner_text("body")


def test_a_launch_that_died_before_its_first_forward_gets_a_page(show, tmp_path):
    (tmp_path / RUN).mkdir()
    folder = write_launch(tmp_path, [])
    assert "No records" in command("report", folder, "-o", tmp_path / "a", status=2).stderr
    crash(folder)
    assert "KeyError" in show(folder).inner_text("#verdict.failed")


def test_an_older_tool_s_log_gives_what_it_can_and_its_crash(show, tmp_path):
    lines = [log_line(as_older_tools_wrote(record)) for record in serve(30, noise=0.02)]
    lines.append("ERROR 01-02 03:04:06 a.py:1] torch.OutOfMemoryError: CUDA out of memory.")
    page = show(write_lines(tmp_path / "log", lines))
    assert plotted(page, "timeline")[0]["x"] == list(range(30))
    assert page.locator("#batch-size, #ranks").count() == 0
    assert "CUDA out of memory" in page.inner_text("#crashes")


def test_timer_lines_alone_give_a_page(show, tmp_path):
    page = show(write_lines(tmp_path / "log", ["[BI100_PROFILE] moe.routed 1.500 ms"] * 3))
    assert plotted(page, "regions")[0]["x"] == [1.5]


def test_text_from_a_log_stays_text(show, tmp_path):
    odd = ODD
    records = serve(20, ranks=2, run=odd, plant=lambda step: step.metadata.update(phase=odd))
    for record in records:
        record["regions"][odd] = record["regions"].pop("layer.mlp")
    folder = write_launch(tmp_path, records, flags={"model": odd, odd: odd}, versions={"vllm": odd})
    write_jsonl(folder / "stalls-a-1.jsonl", [stall("gc", where=odd, stack=[odd])])
    page = show(folder)
    assert page.locator("main a, main img, header a, header img").count() == 0
    assert page.inner_text("h1") == odd
    assert odd[:31] + "…" in page.locator("#regions .ytick").all_text_contents()
    assert odd in page.locator("#timeline .key span").all_text_contents()


def test_the_page_does_not_grow_with_the_run(tmp_path):
    def size(steps):
        records = serve(steps, noise=0.3, batches=range(1, 200), detail_every=0)
        for n, record in enumerate(records[: steps // 10]):
            record["metadata"]["phase"] = f"{n}" + "<" * 2000
            record["regions"][f"{n}" + "&" * 2000] = {"count": 1, "total_ms": 1}
        folder = write_launch(tmp_path / str(steps), records)
        holds = [stall("event_loop", where=f"{n}" + '"' * 2000) for n in range(steps // 10)]
        write_jsonl(folder / "stalls-a-1.jsonl", holds)
        command("report", folder, "-o", tmp_path / "report.html")
        return (tmp_path / "report.html").stat().st_size

    short, long = size(4000), size(12000)
    assert long < min(15e6, short + 150_000)


def test_without_plotly_it_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    result = command("report", "-", "-o", tmp_path / "a", stdin=json.dumps(serve(1)[0]), status=2)
    assert "pip install plotly" in result.stderr


def test_a_kernel_trace_gets_its_regions_and_kernels_as_text(show, tmp_path):
    hostile = "<img src=x onerror=alert(1)>"
    trace = decoding().step([*forward(), (hostile, "unclassified")], annotation(decode=8))
    page = show(trace.save(tmp_path / "t.json.gz"))
    assert "attention" in page.locator("#verdict").inner_text()
    assert page.locator("#by-region .bars .point").count() >= 6
    assert hostile in page.locator("#kernels").inner_text()


def test_the_page_of_a_plain_log(show, tmp_path):
    page = show(made_up.write_log(tmp_path / "<b>a.log", made_up.CASES["full cache"][0]))
    assert page.inner_text("#verdict h2").startswith("The KV cache is too small")
    assert page.locator("#timeline .chart .point").count() == 6 * 12
    assert "<b>a.log" in page.inner_text("#engine")
    page_checks.check_layout(page, 390)
