"""vLLM's own /metrics, saved or at a URL."""

import itertools
import socket
from types import SimpleNamespace

import pytest

from tests.unit.analysis.workload import command
from tests.unit.vllm_stats.made_up import CASES, OLD_NAMES, Moment, answer, first_problem, scrapes
from vllm_probe.analysis.vllm_stats import scrapes as source

HEALTHY, FULL, FEW = (CASES[name][0] for name in ("healthy", "full cache", "few sequences"))


@pytest.fixture
def saved(tmp_path):
    def save(*texts):
        paths = [tmp_path / f"{len(list(tmp_path.iterdir()))}-{n}.prom" for n in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        return paths

    return save


@pytest.fixture
def live(serve, monkeypatch):
    """A URL that gives these pages in turn, while a made-up clock runs."""
    clock = SimpleNamespace(now_s=1e9, time=lambda: clock.now_s)
    clock.sleep = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    monkeypatch.setattr(source, "time", clock)

    def start(pages):
        replies = itertools.chain(pages, itertools.repeat(pages[-1]))
        return serve(lambda *_: (200, next(replies)))

    return start


@pytest.mark.parametrize("name", CASES)
def test_each_case_at_a_url(name, live):
    moments, kind, limit = CASES[name]
    result = answer("summary", live(scrapes(moments)))
    assert (first_problem(result), result["scheduler"]["limit"]) == (kind, limit)
    assert "Healthy" not in result["verdict"]


@pytest.mark.parametrize("name", CASES)
def test_each_case_in_saved_scrapes_in_any_order(name, saved):
    moments, kind, limit = CASES[name]
    pages = scrapes(moments)
    result = answer("summary", *saved(*pages[::-1]))
    # With no times, a queue's growth does not show.
    assert first_problem(result) == {"overloaded": "queueing"}.get(kind, kind)
    assert result["scheduler"]["limit"] == limit
    assert result["output_tokens_per_second"] is None
    assert answer("summary", *saved("".join(pages)))["findings"] == result["findings"]


@pytest.mark.parametrize(
    ("now", "limit"),
    [
        (Moment(64, 64), "max_num_seqs"),
        (Moment(63, 64), "max_num_seqs"),
        (Moment(37, 20), "other"),
        (Moment(8, 20, prompt_tokens=50_000), "other"),
        (Moment(64, 9, 0.99), "kv_cache"),
        (Moment(37, 2), None),
    ],
)
def test_one_moment_has_a_limit_and_no_cost(now, limit, saved):
    result = answer("summary", *saved(scrapes([now._replace(waiting=0)] * 99 + [now])[-1]))
    assert result["scheduler"]["limit"] == limit
    assert [each["cost_s"] for each in result["findings"]] == [None] * bool(limit)
    assert result["scheduler"]["limit_share"] is None


@pytest.mark.parametrize(("moments", "kind"), [(FULL, "preemption"), (FEW, "queueing")])
def test_a_problem_that_has_passed_is_said_to_be_earlier(moments, kind, live):
    result = answer("summary", live(scrapes([*moments, Moment(0, requests=0)])[-1:]))
    assert (first_problem(result), result["verdict"][:8]) == (kind, "Earlier,")
    # No flag is advised for a limit that was not seen.
    assert bool(result["findings"][0]["changes"]) == (kind == "preemption")


def test_latency_is_of_the_time_between_scrapes(saved):
    pages = scrapes([Moment(between_s=0.2)] * 5 + [Moment(between_s=0.03)] * 2)
    waits = answer("summary", *saved(pages[4], pages[6]))["inter_token"]
    assert (waits["mean_ms"], waits["estimated"]) == (30, True)
    assert waits["buckets_ms"] == {"p50": [25, 50], "p99": [25, 50]}
    assert 25 < waits["p50_ms"] < waits["p99_ms"] <= 50


def test_an_engine_that_stands_still_is_stuck(live):
    assert first_problem(answer("summary", live(scrapes([Moment()])))) == "stuck"


@pytest.mark.parametrize(
    ("more", "kind"),
    [
        ('vllm:request_success_total{finished_reason="error",{labels}} 30\n', "failed_requests"),
        ("vllm:e2e_request_latency_seconds_sum{{labels}} 9000\n", "unexplained"),
    ],
)
def test_errors_and_time_outside_the_engine(more, kind, saved):
    page = scrapes(HEALTHY)[-1].replace("e2e_request_latency_seconds_sum", "unused")
    page += more.replace("{labels}", 'engine="0",model_name="acme/llm"')
    assert first_problem(answer("summary", *saved(page))) == kind


def renamed(page):
    for new, old in OLD_NAMES.items():
        page = page.replace(f"vllm:{new}", f"vllm:{old}")
    return page


@pytest.mark.parametrize(
    "save",
    [
        renamed,
        lambda page: (
            page + "".join(sorted(set(renamed(page).splitlines(True)) - set(page.splitlines(True))))
        ),
        lambda page: page.replace("vllm:", "ray_vllm_"),
        lambda page: page.replace("\n", "\r\n").encode("utf-16"),
        lambda page: f"$ curl -i localhost:8000/metrics\nHTTP/1.1 200 OK\n\n```\n{page}```",
        lambda page: "".join(f"    {line} 1767225600000\n" for line in page.splitlines()),
        lambda page: (
            page + 'vllm:num_requests_swapped{engine="0",model_name="acme/llm"} NaN\nvllm:x{'
        ),
    ],
)
def test_other_names_and_shapes_give_the_same(save, saved):
    page = scrapes(FULL)[-1]
    assert answer("summary", *saved(save(page))) == answer("summary", *saved(page))


def test_the_caches_flags_come_from_the_page(saved):
    info = 'vllm:cache_config_info{engine="0",num_gpu_blocks_override="40"} 1.0\n'
    (change,) = answer("summary", *saved(scrapes(FULL)[-1] + info))["findings"][0]["changes"]
    assert (change["flag"], change["now"]) == ("--num-gpu-blocks-override", 40)


def test_the_latency_gate(saved):
    base, new = saved(scrapes([Moment()])[0], scrapes([Moment(between_s=0.03)])[0])
    command("compare", base, new, "--fail-latency-above", 60)
    assert "50.0%" in command("compare", base, new, "--fail-latency-above", 40, status=1).stderr


def test_a_fleet_names_a_server_that_cannot_be_read(live, serve):
    urls = live(scrapes([Moment(0)])), serve(lambda *_: (503, ""))
    assert answer("fleet", *urls)["verdict"] == "1 of 2 servers cannot be read."


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, "<html>Welcome</html>"), "no metrics of vLLM"),
        ((200, "node_load1 0.5\n"), "no metrics of vLLM"),
        ((401, ""), "refused the login"),
        ((404, ""), "HTTP status 404"),
        ((302, "", ("Location", "/login")), "redirect"),
    ],
)
def test_what_is_not_vllm_gets_a_clear_message(serve, reply, message):
    url = serve(lambda *_: reply).replace("//", "//user:hunter2@")
    error = command("summary", url, status=2).stderr
    assert message in error
    assert "hunter2" not in error


def test_replicas_behind_one_address_are_not_taken_for_one(live):
    url = live([scrapes(HEALTHY)[0], scrapes(FULL)[-1], scrapes(HEALTHY)[1]])
    assert "load balancer" in command("summary", url, status=2).stderr


def test_a_server_whose_requests_never_show_as_running_is_watched(live):
    pages = scrapes([each._replace(running=1) for each in CASES["fall in hits"][0]])[5:]
    pages = [
        page.replace(
            'running{engine="0",model_name="acme/llm"} 1',
            'running{engine="0",model_name="acme/llm"} 0',
        )
        for page in pages
    ]
    assert first_problem(answer("summary", live(pages))) == "prefix_cache"


def test_a_command_that_needs_files_says_so():
    error = command("plan", "http://user:hunter2@127.0.0.1:1", status=2).stderr
    assert "take a URL" in error
    assert "hunter2" not in error


def test_a_dead_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        error = command("summary", f"127.0.0.1:{unused.getsockname()[1]}", status=2).stderr
    assert "Connection refused" in error


def test_metrics_have_no_history(live, saved):
    for given in (live(scrapes(FULL)), *saved(scrapes(FULL)[0])):
        assert "Prometheus" in command("summary", given, "--since", "1h", status=2).stderr
