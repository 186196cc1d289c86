"""The slow-forward sampler, and the stacks that it takes."""

import gc
import inspect
import json
import re
import threading
import time
from contextlib import contextmanager

import pytest

from vllm_probe import stacks
from vllm_probe.formats.record import Metadata
from vllm_probe.stalls.slow_forward import SlowForwards
from vllm_probe.timing.ring import Row


def compile_kernel(entered, release, prompt):
    entered.set()
    release.wait()  # blocks


@contextmanager
def blocked_thread(target=compile_kernel):
    entered, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=target, args=(entered, release, "USER PROMPT"))
    thread.start()
    entered.wait()
    while stacks.sample(thread.ident)[-1].function.rpartition(".")[2] != "wait":
        time.sleep(0.001)
    yield thread.ident
    release.set()
    thread.join()


BLOCKING_LINE = inspect.getsourcelines(compile_kernel)[1] + 2


def forward(step=1, tokens=8, prefill=0, detail=False, graph="full", **more):
    phase = more.pop("phase", "mixed" if prefill else "decode")
    more = {"decode_tokens": tokens, "prefill_tokens": prefill, "graph": graph} | more
    return Metadata("run", "host", 1, 0, 0, step, 123, phase, "cuda", detail, **more)


def in_flight(step):
    return Row(step, *[0] * (len(Row._fields) - 1))


def watch(*seen):
    """A watch that has seen forwards with these times, and the list that it reports to."""
    pauses = []
    slow = SlowForwards(0.1, pauses.append)
    for facts, seconds in seen:
        slow.learn(facts, seconds)
    return slow, pauses


def test_a_slow_forward_is_blamed_on_the_line_above_the_standard_library():
    slow, pauses = watch((forward(), 4.0), *[(forward(), 0.02)] * 3)
    with blocked_thread() as ident:
        slow.sample(in_flight(5), 0.1, ident)
    slow.judge(forward(5), 0.15, host_s=0.15)
    (pause,) = pauses
    assert (pause.kind, pause.step, pause.time_unix_us) == ("slow_forward", 5, 123)
    assert (pause.seconds, pause.typical_seconds) == pytest.approx((0.15, 0.02), rel=0.01)
    assert (pause.coroutine, pause.where) == ("compile_kernel", f"{__file__}:{BLOCKING_LINE}")
    assert "threading.py" in pause.stack[-1]
    assert "USER PROMPT" not in repr(pause)


@pytest.mark.parametrize(
    ("typical", "seconds", "gc_seconds", "reported"),
    [
        (0.01, 0.09, 0, False),  # Nine times slower, but under the threshold.
        (1.0, 2.9, 0, False),  # A long prefill is not a stall.
        (1.0, 3.01, 0, True),
        (None, 0.9, 0, False),
        (None, 1.1, 0, True),
        (0.01, 0.4, 0.35, False),
    ],
)
def test_what_counts_as_slow(typical, seconds, gc_seconds, reported):
    slow, pauses = watch(*[(forward(), typical)] * 3 if typical else ())
    slow.judge(forward(gc_us=gc_seconds * 1e6), seconds, host_s=0.001)
    expected = [("device", pytest.approx(typical))] if reported else []
    assert [(pause.where, pause.typical_seconds) for pause in pauses] == expected


@pytest.mark.parametrize(
    ("facts", "reported"),
    [
        ({}, True),
        ({"tokens": 7}, True),
        ({"detail": True}, False),
        ({"graph": "none"}, False),
        ({"padded_tokens": 512}, False),
        ({"tokens": 256}, False),
        ({"decode_context": 500_000}, False),
        ({"prefill": 2048}, False),
        ({"phase": "dummy"}, False),
    ],
    ids=str,
)
def test_a_forward_with_more_to_do_is_not_slow_beside_the_others(facts, reported):
    slow, pauses = watch(*[(forward(), 0.01)] * 20)
    slow.judge(forward(**facts), 0.4, host_s=0.4)
    assert bool(pauses) == reported


@pytest.mark.parametrize(
    "how", [{"detail": True}, {"graph": "none"}, {"phase": "unknown"}], ids=str
)
def test_forwards_that_run_another_way_are_judged_against_their_own_kind(how):
    slow, pauses = watch(*[(forward(), 0.01), (forward(**how), 1.5)] * 20)
    for step, (facts, seconds) in enumerate([(how, 1.6), (how, 5), ({}, 0.2)]):
        slow.judge(forward(step, **facts), seconds, host_s=0)
    assert [pause.step for pause in pauses] == [1, 2]


def test_old_samples_are_forgotten():
    slow, pauses = watch()
    for step in range(100):
        slow.sample(in_flight(step), 2.0, threading.get_ident())
    for step in (0, 99):
        slow.judge(forward(step), 2.0, host_s=2.0)
    assert [pause.where == "not sampled" for pause in pauses] == [True, False]


def test_blame_stops_where_the_samples_part():
    def stack(*places):
        return tuple(stacks.Frame("/app/a.py", line, name, False) for name, line in places)

    spread = {stack(("outer", 1), (f"leaf{i}", 9)): 1 for i in range(3)}
    assert stacks.blame(spread).where == "/app/a.py:1"
    one_function = {stack(("outer", 1), ("leaf", line)): line for line in (4, 5, 6)}
    assert stacks.blame(one_function).where == "/app/a.py:6"


def test_all_threads_has_faulthandlers_layout_and_no_values():
    with blocked_thread() as ident:
        text = stacks.all_threads(ident)
    first, *others = text.split("\n\n")
    header, *frames = first.splitlines()
    assert header == f"Thread 0x{ident:016x} (most recent call first):"
    assert all(re.fullmatch(r'  File ".+", line \d+ in \w+', frame) for frame in frames)
    assert frames[0].endswith(" in wait")
    assert f'  File "{__file__}", line {BLOCKING_LINE} in compile_kernel' in frames
    assert f"{threading.get_ident():x}" in others[0]
    assert "USER PROMPT" not in text
    assert gc.isenabled()


def test_a_deep_stack_keeps_its_innermost_frames():
    def recurse(entered, release, prompt, depth=500):
        if depth:
            return recurse(entered, release, prompt, depth - 1)
        return compile_kernel(entered, release, prompt)

    with blocked_thread(recurse) as ident:
        lines = stacks.all_threads(ident).split("\n\n")[0].splitlines()
    assert len(lines) == 102
    assert lines[-1] == "  ..."
    assert "compile_kernel" in json.dumps(lines[:5])
