"""A real Prometheus that holds made-up servers' past. A proxy in front of it plays the login."""

import contextlib
import subprocess
import urllib.error
import urllib.request

import pytest

from tests.serving.server import free_port, until
from tests.unit.analysis.workload import command
from tests.unit.vllm_stats.made_up import CASES, READY_S, Moment, answer, first_problem, samples
from vllm_probe.analysis.read.selection import Period
from vllm_probe.analysis.vllm_stats.prometheus import Prometheus

TOKEN = "planted-token-5e2a"
PERIOD = ("--since", f"{READY_S + 10:.0f}", "--until", f"{READY_S + 120:.0f}")
HEALTHY, FULL, FEW = (CASES[name][0] for name in ("healthy", "full cache", "few sequences"))


def fleet_of(count):
    """The second is slow, and the third gets four times the traffic."""
    odd = {1: Moment(14, between_s=0.028), 2: Moment(40, requests=160, between_s=0.03)}
    return [[odd.get(number, Moment())] * 12 for number in range(count)]


def stored():
    """Each pod's labels, and its series at each time."""
    for name, (moments, _, _) in CASES.items():
        yield f'case="{name}",pod="only"', list(samples(moments))
    for count in (5, 100):
        for number, moments in enumerate(fleet_of(count)):
            yield f'case="fleet of {count}",pod="pod-{number}"', list(samples(moments))
    yield 'case="restart",pod="only"', [*samples(HEALTHY[:6]), *samples(HEALTHY[6:])]
    yield 'case="cured",pod="only"', [*samples(FEW[:6]), *samples([Moment(36)] * 6)]
    yield 'case="worse",pod="only"', list(samples(HEALTHY[:6] + FULL[6:]))


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    with (folder / "past").open("w") as past:
        for labels, moments in stored():
            for name, own in moments[0]:
                past.writelines(
                    f'vllm:{name}{{{own}{labels},model_name="m"}} {each[name, own]} {time_s:.0f}\n'
                    for time_s, each in zip(
                        range(int(READY_S) + 10, 2**32, 10), moments, strict=False
                    )
                )
        past.write("# EOF\n")
    (folder / "prometheus.yml").write_text("{}")
    fill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "past", "data"]
    subprocess.run(fill, cwd=folder, check=True, capture_output=True)
    options = f"--web.listen-address=127.0.0.1:{port}", "--storage.tsdb.retention.time=100y"
    options += "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    process = subprocess.Popen(["prometheus", *options], cwd=folder, stderr=subprocess.DEVNULL)
    url = f"http://127.0.0.1:{port}"
    try:
        until(lambda: get(f"{url}/-/ready")[0] == 200, 60, "Prometheus")
        yield url
    finally:
        process.kill()
        process.wait()


def get(url):
    with contextlib.suppress(OSError):
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                return 200, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()
    return 502, b""


def of(case):
    return "--label", f"case={case}"


@pytest.mark.parametrize("name", CASES)
def test_each_case(name, prometheus):
    moments, kind, limit = CASES[name]
    period = (*PERIOD[:3], f"{READY_S + 10 * len(moments):.0f}")
    result = answer("summary", prometheus, *of(name), *period)
    assert (first_problem(result), result["scheduler"]["limit"]) == (kind, limit)


def test_counters_that_begin_again(prometheus):
    whole, restarted = (
        answer("summary", prometheus, *of(c), *PERIOD) for c in ("healthy", "restart")
    )
    tokens = sum(each.output_tokens for each in HEALTHY[1:])
    assert whole["inter_token"]["count"] == restarted["inter_token"]["count"] == tokens
    assert 10 < restarted["inter_token"]["p50_ms"] <= 25
    assert [each["kind"] for each in restarted["findings"]] == ["restarts"]


def test_a_start_that_cured_a_problem_is_judged_by_itself(prometheus, monkeypatch):
    both = answer("summary", prometheus, *of("cured"), *PERIOD)
    assert [c["now"] for f in both["findings"] for c in f["changes"]] == [16], both
    monkeypatch.setattr(
        Prometheus, "period", lambda *_: Period(*(10**6 * int(s) for s in PERIOD[1::2]))
    )
    newest = answer("summary", prometheus, *of("cured"))
    assert first_problem(newest) is None
    assert "Then: Requests wait in the queue" in newest["findings"][0]["text"]


def test_a_year_is_within_the_limit_on_points(prometheus):
    year = "--since", f"{READY_S - 365 * 86_400:.0f}", "--until", PERIOD[3]
    error = command("summary", prometheus, *of("full cache"), *year, status=2).stderr
    assert "a shorter one" in error
    day = "--since", f"{READY_S - 86_400:.0f}", "--until", PERIOD[3]
    assert first_problem(answer("summary", prometheus, *of("full cache"), *day)) == "preemption"


def test_the_last_scrape_of_a_server_that_has_gone_is_no_stuck_engine(prometheus):
    result = answer("summary", prometheus, *of("healthy"), *PERIOD[:3], f"{READY_S + 400:.0f}")
    assert [(each["kind"], each["problem"]) for each in result["findings"]] == [("unread", False)]
    assert result["period"]["seconds"] == 110


def test_two_periods(prometheus):
    middle = f"{READY_S + 65:.0f}"
    periods = "--base-since", PERIOD[1], "--since", middle, "--until", PERIOD[3]
    result = answer("compare", prometheus, *of("worse"), *periods)
    assert (first_problem(result["base"]), first_problem(result["new"])) == (None, "preemption")
    assert result["felt"][0]["wait"] == "first_token"


def test_a_fleet_of_any_size_takes_the_same_queries(prometheus, serve):
    asked = []
    url = serve(lambda path, _: asked.append(path) or get(prometheus + path))
    counts = []
    for size in (5, 100):
        asked.clear()
        replicas = answer("fleet", url, *of(f"fleet of {size}"), *PERIOD)["replicas"]
        counts.append(len(asked))
        assert len(replicas) == size
        assert [each["name"] for each in replicas if each["outlier"]] == ["pod-1"]
        assert [each["name"] for each in replicas if each["traffic"]] == ["pod-2"]
    assert counts[0] == counts[1]


def test_labels_select_and_stay_values(prometheus):
    some = "--label", "pod=~pod-[03]", "--label", 'case="fleet of 5"'
    assert len(answer("fleet", prometheus, *some, *PERIOD)["replicas"]) == 2
    hostile = "--label", 'case=x"} or {pod="only'
    assert (
        "has no metrics of vLLM"
        in command("summary", prometheus, *hostile, *PERIOD, status=2).stderr
    )
    assert "must look like" in command("summary", prometheus, "--label", "pod", status=2).stderr
    error = command("summary", prometheus, "--label", "pod=~(", status=2).stderr
    assert "error parsing regexp" in error


def test_a_token(prometheus, serve, monkeypatch):
    def guarded(path, headers):
        is_in = headers["Authorization"] == f"Bearer {TOKEN}"
        return get(prometheus + path) if is_in else (401, f"not {headers['Authorization']}")

    arguments = "summary", serve(guarded), *of("full cache"), *PERIOD
    assert "put a bearer token in PROMETHEUS_TOKEN" in command(*arguments, status=2).stderr
    monkeypatch.setenv("PROMETHEUS_TOKEN", "wrong-" + TOKEN)
    refused = command(*arguments, status=2).output
    monkeypatch.setenv("PROMETHEUS_TOKEN", TOKEN + "\n")
    shown = command(*arguments).output
    assert "It refused the token" in refused
    assert shown.startswith("The KV cache")
    assert TOKEN not in refused + shown


@pytest.mark.parametrize("is_redirect", [True, False])
def test_a_token_follows_no_redirect_and_is_in_no_error(serve, monkeypatch, is_redirect):
    monkeypatch.setenv("PROMETHEUS_TOKEN", TOKEN)
    reached = []
    elsewhere = serve(lambda *request: reached.append(request) or (200, ""))
    echo = 422, f'{{"status": "error", "error": "bad {TOKEN}"}}'
    reply = (307, "", ("Location", elsewhere)) if is_redirect else echo
    url = serve(lambda _, headers: reply if headers["Authorization"] else (401, ""))
    error = command("summary", url, status=2).output
    assert ("redirect" if is_redirect else "bad ***") in error
    assert TOKEN not in error
    assert not reached
