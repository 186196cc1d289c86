import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.analysis.shapes import SHAPES, TIME, cri, text
from vllm_probe.analysis.read.blocks import MAX_LINE_BYTES, Damage
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.lines import Log, LogLine

HEADER = "INFO 01-02 03:04:05 [probe.py:10]"


def parse(*lines):
    return list(Log(text(lines)).lines())


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_messages_in_order(shape, tmp_path):
    lines = [f"(Worker_TP{n % 2} pid={90 + n % 2}) {HEADER}   hello, nº {n}" for n in range(12)]
    (tmp_path / "log").write_bytes(SHAPES[shape](lines))
    found = [line for line in Log(tmp_path / "log").lines() if "hello" in line.text]
    assert [(line.text, line.process, line.pid, line.tp_rank) for line in found] == [
        (f"  hello, nº {n}", f"Worker_TP{n % 2}", 90 + n % 2, n % 2) for n in range(12)
    ]


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("hello", {}),
        ("INFO 01-02 03:04:05 probe.py:10] hello", {"level": "INFO"}),
        ("ERROR 01-02 03:04:05 [entrypoints/.../chat/serving.py:10] hello", {"level": "ERROR"}),
        ("(VllmWorkerProcess pid=90) hello", {"process": "VllmWorkerProcess", "pid": 90}),
        ("(ApiServer_1 pid=5) hello", {"process": "ApiServer_1", "pid": 5}),
        (
            "(VllmWorker rank=3 pid=9) hello",
            {"process": "VllmWorker rank=3", "pid": 9, "tp_rank": 3},
        ),
        (
            "(EngineCore_0 pid=80) (VllmWorker TP1 pid=90) hello",
            {"process": "VllmWorker TP1", "pid": 90, "tp_rank": 1},
        ),
        (
            "(Worker_DP0_PP1_PCP0_TP2_DCP0_EP3 pid=90) hello",
            {"process": "Worker_DP0_PP1_PCP0_TP2_DCP0_EP3", "pid": 90, "tp_rank": 2},
        ),
        (
            "(Worker_TP1 pid=90) (VllmWorkerProcess pid=90) hello",
            {"process": "Worker_TP1", "pid": 90, "tp_rank": 1},
        ),
        ("(pid=7, ip=192.0.2.1) hello", {"pid": 7}),
        ("#033[36m(raylet)#033[0m hello", {"process": "raylet"}),
        (
            "[rank2]:[E102 03:04:05.123456789 Group.cpp:1595] hello",
            {"tp_rank": 2, "level": "ERROR"},
        ),
        ("ERROR [core.py:10] hello", {"level": "ERROR"}),
        ("WARNING:vllm.a:hello", {"level": "WARNING"}),
        ("2026-01-02 03:04:05 - launcher - INFO - (pid=7) hello", {"pid": 7}),
        ("[2026-01-02 03:04:05 TP5] hello", {"tp_rank": 5}),
        (f"[pod/vllm-0/server] {TIME} hello", {"source": "vllm-0/server"}),
        ("vllm-1  | hello", {"source": "vllm-1"}),
        ("Jan 02 03:04:05 node-a kernel: hello", {"source": "node-a/kernel"}),
    ],
)
def test_who_wrote_a_line(line, fields):
    assert parse(line) == [LogLine("hello", 1, **fields)]


@pytest.mark.parametrize(
    "message",
    [
        "Worker proc VllmWorker-1 (pid=91) died",
        "node-a:90:91 [0] transport/nvls.cc:157 NCCL WARN hello",
        "took [5ms] and then [12m 3s]",
        '{"a": 1}',
        "name | value",
        "[ERROR] a script says so",
    ],
)
def test_a_message_that_resembles_a_wrapper_stays_whole(message):
    assert [line.text for line in parse(message, f"{HEADER} {message}")] == [message] * 2


@pytest.mark.parametrize("process", ["", "(EngineCore pid=80) "])
@pytest.mark.parametrize(
    "header",
    [
        "2026-01-02 03:04:05,678 - vllm.a - ERROR -",
        "2026-01-02 03:04:05,678 - ERROR - a.py:10 -",
        "2026-01-02 03:04:05,678 [ERROR] vllm.a:",
        "2026-01-02 03:04:05,678 vllm.a 80 ERROR",
        "2026-01-02T03:04:05+0000 ERROR [a.py:10]",
        "[2026-01-02 03:04:05] [ERROR] [vllm.a]",
        "ERROR 2026-01-02 03:04:05,678 vllm.a:",
        "2026-01-02 03:04:05.678 | ERROR    | vllm.a:run:10 -",
    ],
)
def test_a_custom_format_gives_the_level_and_the_time(process, header):
    (line,) = parse(f"{process}{header} vllm.a.EngineError: hello")
    assert (line.text, line.level) == ("vllm.a.EngineError: hello", "ERROR")
    assert (line.year, line.day, line.second_of_day) == (2026, "01-02", 11_045)


@pytest.mark.parametrize("message", ["ERROR:    hello", "node-a:9:9 [0] NCCL INFO hello"])
def test_a_collectors_time_does_not_make_a_custom_format(message):
    assert parse(f"{TIME} {message}") == [LogLine(message, 1)]


def test_ranks_mixed_inside_a_line_are_parted():
    lines = parse('(Worker_TP0 pid=90) {"a":(Worker_TP1 pid=91) {"a":2}')
    assert [(line.pid, line.text) for line in lines] == [(90, '{"a":'), (91, '{"a":2}')]


def test_a_formatter_s_traceback_becomes_lines():
    fields = {"levelname": "ERROR", "message": "failed", "exc_info": "Traceback:\n  File a\nOops"}
    lines = parse(json.dumps(fields))
    assert [line.text for line in lines] == ["failed", "Traceback:", "  File a", "Oops"]
    assert {(line.level, line.number) for line in lines} == {("ERROR", 1)}


def test_split_lines_are_joined_within_each_pod_and_numbered_from_their_start():
    a, b = ([f"[pod/{p}/c] {x}" for x in cri([p * 6], 3) if "stdout" in x] for p in "ab")
    lines = parse(a[0], b[0], a[1], b[1], f"{TIME} stdout P cut off")
    assert [(line.text, line.number) for line in lines] == [
        ("aaaaaa", 1),
        ("bbbbbb", 2),
        ("cut off", 5),
    ]


def test_a_line_over_the_limit_is_skipped_without_being_held(tmp_path):
    with gzip.open(tmp_path / "log.gz", "wb", compresslevel=1) as out:
        out.write(b"before\n")
        for _ in range(6):
            out.write(b"x" * MAX_LINE_BYTES)
        out.write(b"\nafter\n")
    damage = Damage()
    tracemalloc.start()
    try:
        lines = list(Log(tmp_path / "log.gz", damage).lines())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [(line.text, line.number) for line in lines] == [("before", 1), ("after", 3)]
    assert damage.overlong_lines == 1
    assert peak_bytes < 1.5 * MAX_LINE_BYTES


def test_parts_that_add_up_to_an_overlong_line_are_skipped():
    damage, part = Damage(), f"{TIME} stdout P " + "x" * 2**20
    blocks = [text([part])] * 17 + [text([f"{TIME} stdout F end", f"{TIME} stdout F next"])]
    assert [line.text for line in Log(b"".join(blocks), damage).lines()] == ["next"]
    assert damage.overlong_lines == 1


def test_looking_at_the_head_loses_no_line(tmp_path):
    lines = [f"line {n}" for n in range(50_000)]
    (tmp_path / "log").write_bytes(text(lines))
    log = Log(tmp_path / "log")
    assert log.head(10).startswith(b"line 0\nline 1\n")
    assert 200_000 <= len(log.head(200_000)) < len(text(lines))
    assert [line.text for line in log.lines()] == lines


def test_a_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        list(Log(tmp_path / "absent").lines())


FRAGMENTS = [
    *(TIME, " stdout P ", " stdout F ", HEADER, "(Worker pid=1) ", "[rank0]:", "\x1b[0m", "> "),
    *('{"log":', '{"MESSAGE":', '{"message":', '{"line":', '"timestamp":1', '"stream":"a"', "null"),
    *('{"data":{"result":[', '"values":', "[BI100_PROFILE_EVENT] ", "Time,Line", "9" * 30),
    *('{"events":[', '"@message"', '"textPayload":', "timestamp,message", "__CURSOR=", "MESSAGE"),
    *'{}[],"\n\r\0 é',
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25))
def test_any_text_reads_as_single_lines(fragments):
    try:
        lines = parse("".join(fragments))
    except InputError as error:
        assert "cut short or damaged" in str(error)
        return
    for line in lines:
        assert line.text.strip()
        assert not set(line.text) & {"\n", "\r"}
