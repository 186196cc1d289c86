import json
import shutil
import sys

import pytest
from playwright.sync_api import sync_playwright

from tests.unit.analysis.engine_model import FEW_BLOCKS, simulate
from tests.unit.analysis.kernels import annotation, decoding, forward
from tests.unit.analysis.workload import (
    RUN,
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
from vllm_probe.wording import time_of_day


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        yield chromium
        chromium.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of a PATH. It must raise no error and ask for no other file."""
    page = browser.new_page(offline=True)
    output, problems = tmp_path / "report.html", []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url == output.as_uri() or problems.append(request))

    def show(path, *options):
        command("report", path, *options, "-o", output)
        page.goto(output.as_uri())
        assert page.locator(".chart").count() == page.locator(".chart:has(.main-svg)").count()
        return page

    yield show
    page.close()
    assert problems == []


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
    assert "CUDA out of memory" in page.inner_text("#verdict.failed")
    findings = page.locator(".finding.problem").all_inner_texts()
    assert "Too slow." in "".join(findings)
    assert "Rank 1 is late: the others wait 4.00 ms" in "".join(findings)
    assert page.locator("#forwards .point").count() >= 200
    assert [(t["x"], t["y"]) for t in plotted(page, "batch-size")] == [
        ([8, 16], [14, 15]),
        ([256], [45]),
    ]
    assert plotted(page, "regions")[0]["y"][0] == "layer.mlp"
    assert plotted(page, "ranks")[0]["y"] == [-4, 4]
    assert plotted(page, "all-reduce")[0]["y"] == [50]
    assert "garbage collection took 90.0 ms" in page.inner_text("#slowest")
    assert page.locator("#stalls td").all_inner_texts()[2:5] == ["auth.py:7", "2", "0.600"]
    assert "oom" in page.inner_text("#crashes")
    assert str(tmp_path) not in page.inner_text("body")
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def highest_dot(page, chart):
    page.locator(chart).scroll_into_view_if_needed()
    boxes = page.locator(f"{chart} .point").evaluate_all(
        "dots => dots.map(dot => dot.getBoundingClientRect().toJSON())"
    )
    box = min(boxes, key=lambda box: box["top"])
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize("width", [1200, 390])
def test_a_spike_gives_its_time_batch_and_cause(show, tmp_path, width):
    folder = simulate(tmp_path, long_every=15).folder
    step = summary(folder)["longest_steps"][0]
    page = show(folder)
    page.set_viewport_size({"width": width, "height": 800})
    page.reload()
    assert page.inner_text("#verdict.problem") == "New prompts hold up other requests' tokens."
    assert page.locator(".tile span").first.inner_text() == "p50 between tokens"
    assert "Try --max-num-batched-tokens" in page.inner_text(".advice")
    x, y = highest_dot(page, "#between-tokens")
    page.wait_for_function(
        """([x, y]) => {
            const init = {clientX: x, clientY: y, bubbles: true};
            document.elementFromPoint(x, y).dispatchEvent(new MouseEvent('mousemove', init));
            return !tooltip.hidden;
        }""",
        arg=[x, y],
    )
    tip, box = page.inner_text("#tooltip"), page.locator("#tooltip").bounding_box()
    assert f"{time_of_day(step['time_unix_us'])} UTC" in tip
    assert f"{step['streams']} decoding requests and a prefill of 6,000 tokens" in tip
    assert "Cause: a prefill" in tip
    assert 0 <= box["x"] <= width - box["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    ticks = [each.bounding_box() for each in page.locator("#between-tokens .xtick text").all()]
    assert ticks
    assert all(tick["width"] > tick["height"] for tick in ticks)


def test_the_queue_and_the_kv_cache_are_plotted_beside_the_waits(show, tmp_path):
    served = simulate(tmp_path, **FEW_BLOCKS)
    state, page = summary(served.folder)["scheduler"], show(served.folder)
    _, waiting, kv_usage = page.evaluate("document.getElementById('load').data")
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
    odd = "'\"></script><a href=x>y</a><img src=x>"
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

    short, long = size(2000), size(8000)
    assert long < min(15e6, short + 50_000)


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
