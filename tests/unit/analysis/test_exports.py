"""Logs as services export them, and logs that run newest first."""

import json

import pytest

from tests.unit.analysis import shapes
from tests.unit.analysis.shapes import EXPORTS, SHAPES, TIME, indented, text
from vllm_probe.analysis.explain import explain
from vllm_probe.analysis.read import log_exports
from vllm_probe.analysis.read.blocks import MAX_LINE_BYTES, Damage
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.lines import Log
from vllm_probe.analysis.stalls.log import StallReader


def logged(second, message, level="INFO"):
    return f"(EngineCore pid=80) {level} 01-02 03:04:{second:02} [core.py:10] {message}"


TRACEBACK = [
    "Traceback (most recent call last):",
    '  File "/venv/vllm/v1/worker/gpu_worker.py", line 7, in execute_model',
    "    run()",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
]
COUNTING = [logged(n, f"line {n}") for n in range(12)]
CRASH = [
    logged(0, "non-default args: {}"),
    "(APIServer pid=1) INFO:     Application startup complete.",
    *COUNTING,
    logged(20, "GC took 900.0ms to complete. Collected 0 objects in GC generation 2."),
    *(logged(30, line, "ERROR") for line in TRACEBACK),
]
EITHER_ORDER = EXPORTS | {
    "tac": lambda lines: text(lines[::-1]),
    **{name: SHAPES[name] for name in ("journalctl -r", "logcli", "loki api", "grafana csv")},
}


def texts(content, **options):
    return [line.text for line in Log(content, **options).lines()]


@pytest.mark.parametrize("shape", EITHER_ORDER)
def test_explain_and_stalls_give_the_plain_log_s_result(shape, tmp_path):
    def results(content):
        (path := tmp_path / "log").write_bytes(content)
        verdict = explain([str(path)]).verdict
        stalls = list(StallReader(0.1).read(path))
        return verdict.kind, verdict.ready, verdict.cause.evidence, verdict.advice, stalls

    expected = results(text(CRASH))
    assert (*expected[:2], len(expected[-1])) == ("oom", True, 1)
    assert results(EITHER_ORDER[shape](CRASH)) == expected


@pytest.mark.parametrize("shape", [name for name in EITHER_ORDER if "parts" not in name])
def test_order_holds_when_a_prefilter_drops_most_lines(shape):
    def prefilter(blocks):
        lines = (line for block in blocks for line in block.splitlines(keepends=True))
        return (line for line in lines if b"line 1" in line)

    found = Log(EITHER_ORDER[shape](COUNTING)).lines(prefilter)
    assert [line.text.rpartition("line ")[2] for line in found] == ["1", "10", "11"]


@pytest.mark.parametrize("shape", ["gcloud", "insights csv", "journalctl json-pretty -r", "tac"])
def test_lines_are_numbered_as_in_the_plain_log(shape):
    log = Log(EITHER_ORDER[shape](["first", "", *COUNTING]))
    assert log.is_document()
    assert [line.number for line in log.lines()] == [1, *range(3, 15)]


@pytest.mark.parametrize("shape", [*EXPORTS, "docker", "cri", "kubectl", "logcli", "ci", "plain"])
def test_the_year_is_the_collector_s(shape):
    years = {line.year for line in Log(SHAPES[shape](COUNTING)).lines() if line.header}
    assert years == {None if shape == "plain" else 2026}


@pytest.mark.parametrize(
    ("shape", "source"),
    [
        ("aws logs tail", "ecs/vllm/0f3a"),
        ("aws logs tail, fluent bit", "vllm-0"),
        ("filter-log-events on one line", "2026/[$LATEST_a_b"),
        ("gcloud", "vllm-0/server"),
        ("gcloud csv", "vllm-0"),
        ("journalctl export", "node-a/vllm"),
        ("loki api", "vllm-0"),
    ],
)
def test_the_source_is_kept(shape, source):
    assert {line.source for line in Log(SHAPES[shape](COUNTING)).lines()} == {source}


@pytest.mark.parametrize(
    "shape", ["gcloud", "insights csv", "aws logs tail", "journalctl export -r", "logcli"]
)
def test_a_message_of_several_lines_keeps_their_order(shape):
    before = [f"line {n}" for n in range(12)]
    content = SHAPES[shape]([*before, "\n".join(TRACEBACK), "last"])
    assert texts(content) == [*before, *TRACEBACK, "last"]


def test_times_are_compared_as_times():
    times = ["03:04:05.5Z", "04:04:04+01:00", "03:04:05.25Z", "03:04:05Z"]
    entries = [{"textPayload": x, "timestamp": f"2026-01-02T{x}"} for x in times]
    assert texts(indented(entries)) == [times[1], times[3], times[2], times[0]]


@pytest.mark.parametrize("time", [TIME, "1/2/2026 3:04"], ids=["all the same", "a spreadsheet's"])
@pytest.mark.parametrize("step", [1, -1])
def test_where_the_service_s_times_say_nothing_the_headers_decide(time, step):
    content = shapes.table(("@timestamp", "@message"), *((time, x) for x in COUNTING[::step]))
    assert texts(content) == texts(text(COUNTING))


def test_a_formatter_s_fields_survive_being_parsed_by_the_service():
    payload = {"levelname": "ERROR", "message": "failed", "exc_info": "\n".join(TRACEBACK)}
    columns = [f"jsonPayload.{key}" for key in payload]
    for content in (
        indented([{"jsonPayload": payload, "timestamp": TIME}, {"httpRequest": {}}]),
        shapes.table((*columns, "textPayload", "timestamp"), (*payload.values(), "", TIME)),
        text([json.dumps(payload | {"timestamp": TIME})]),
    ):
        lines = [(line.level, line.text) for line in Log(content).lines()]
        assert lines == [("ERROR", line) for line in ("failed", *TRACEBACK)]


def test_what_journalctl_hid_is_counted():
    damage = Damage()
    assert texts(indented(*shapes.journal([None, [*b"a\x1b[0m"]])), damage=damage) == ["a"]
    assert damage.hidden_by_journal == 1


def test_a_traceback_alone_shows_that_a_log_runs_backwards():
    assert texts(text(TRACEBACK[::-1])) == TRACEBACK


@pytest.mark.parametrize(
    "lines",
    [
        [logged(n, "a") for n in (30, 20, 10)],
        [f"{TIME} {line}" for line in TRACEBACK] + ["2026-01-01T00:00:00Z a"],
        [logged(n + 30 * (n % 2), "a") for n in range(20)],
        [line.replace("01-02", "12-31") for line in COUNTING] + COUNTING,
        ['["vllm", "serve"]', *COUNTING],
        ["{", '  "events": [],', '  "line": "a"', "}", *COUNTING],
        [f"2026-01-02T03:04:05.12{n}00{n}+00:00 Loading weights" for n in range(9)],
    ],
    ids=["excerpts", "dmesg last", "two zones", "new year", "arguments", "settings", "times"],
)
def test_a_plain_log_is_left_as_it_is(lines):
    log = Log(text(lines))
    assert not log.is_document()
    assert log.head(10**6) == text(lines)


def test_a_document_on_one_line_may_be_longer_than_a_line(tmp_path):
    lines = ["x" * (MAX_LINE_BYTES // 2)] * 3
    (tmp_path / "log").write_bytes(EXPORTS["filter-log-events on one line"](lines))
    assert Log(tmp_path / "log").head(10**9).count(b"\n") == 3


@pytest.mark.parametrize(
    ("content", "name", "command"),
    [
        (b"---\ninsertId: a\ntextPayload: 'a'\n", "YAML", "--format=json"),
        (b"b/1\tf/1\nEVENTS\t1767323045000\ta\t1767323045000\n", "AWS CLI", "--output json"),
        (b"events:\n- ingestionTime: 1767323045000\n", "AWS CLI", "--output json"),
        (b"Fri 2026-01-02 03:04:05.000000 UTC [s=%b;i=1]\n" % (b"a" * 32), "verbose", "short-iso"),
        (b"LPKSHHRH\0\0", "binary journal", "journalctl --file"),
        (EXPORTS["gcloud"](COUNTING)[:-50], "Google.* cut short", "gcloud logging read"),
        (EXPORTS["insights csv"](["a,b"] * 3)[:-4], "Insights.* cut short", "aws logs tail"),
        (b"timestamp,message\n1767323045000,a,b\n", "CloudWatch.*line 2", "aws logs tail"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_cure(content, name, command):
    with pytest.raises(InputError, match=f"{name}.*`.*{command}"):
        texts(content)


@pytest.mark.parametrize(("shape", "command"), [("gcloud", "--order=asc"), ("tac", "tac FILE")])
def test_past_the_limit_the_rest_is_not_read(shape, command, tmp_path, monkeypatch):
    monkeypatch.setattr(log_exports, "MAX_HELD_BYTES", 100_000)
    lines, read = COUNTING * 2000, []
    (tmp_path / "plain").write_bytes(text(lines))
    (tmp_path / "log").write_bytes(EITHER_ORDER[shape](lines))
    with pytest.raises(InputError, match=f"at most.*{command}"):
        texts(tmp_path / "log", advance=read.append)
    assert sum(read) < 500_000
    assert Log(tmp_path / "plain").head(10**9) == text(lines)
