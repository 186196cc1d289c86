"""The loop monitor on real loops. Other jobs can only lengthen a hold, so bounds are from below."""

import asyncio
import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import uvloop

from vllm_probe.stalls.garbage import GcLog
from vllm_probe.stalls.loop import LoopWatch

SOURCE = Path(__file__).read_text().splitlines()


def place(mark):
    (number,) = [n for n, line in enumerate(SOURCE, 1) if line.endswith(f"# {mark}")]
    return f"{__file__}:{number}"


@pytest.fixture(params=[uvloop.new_event_loop, asyncio.new_event_loop], ids=["uvloop", "asyncio"])
def loop(request):
    loop = request.param()
    yield loop
    loop.close()


def start_watch(loop, collector, pauses):
    watch = LoopWatch(loop, 0.1, collector, pauses.append)
    sampler = ThreadPoolExecutor(1)
    running = sampler.submit(watch.run)
    sampler.shutdown(wait=False)
    return watch, running


def watch(loop, *bodies, between=lambda: None):
    """The loop's pauses and the collector's long passes while the bodies run, one after another."""
    collector, pauses = GcLog(), []
    monitor, running = start_watch(loop, collector, pauses)
    gc.disable()
    collector.install()
    try:
        loop.call_soon(monitor.work_begins)
        for body in bodies:
            loop.run_until_complete(asyncio.sleep(0.05))
            loop.run_until_complete(body())
            loop.run_until_complete(asyncio.sleep(0.2))
            between()
    finally:
        monitor.stop()
        collector.remove()
        gc.enable()
    running.result(10)
    assert not loop.get_debug()
    return pauses, [p for p in collector.newest_first(0) if p.end_ns - p.start_ns >= 1e8]


def slow_collection(seconds):
    class Garbage:
        def __del__(self):
            ctypes.PyDLL(None).usleep(int(seconds * 1e6))

    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    gc.collect(0)


def test_a_hold_names_the_line_that_blocked_and_not_the_next_await(loop):
    async def middleware(prompt="USER PROMPT"):
        time.sleep(0.3)  # sleeps
        await asyncio.sleep(0)

    began = time.time()
    (pause,), _ = watch(loop, middleware)
    assert (pause.kind, pause.where) == ("event_loop", place("sleeps"))
    assert pause.coroutine.endswith("middleware")
    assert pause.seconds >= 0.275
    assert began < pause.time_unix_us / 1e6 < time.time() - 0.4
    assert "USER PROMPT" not in repr(pause)


def test_a_block_in_the_standard_library_or_with_the_gil_names_its_caller(loop):
    def helper():
        threading.Event().wait(0.25)  # waits

    async def in_library():
        helper()

    async def with_gil():
        ctypes.PyDLL(None).usleep(250_000)  # keeps the GIL

    (first, second), _ = watch(loop, in_library, with_gil)
    assert (first.where, second.where) == (place("waits"), place("keeps the GIL"))
    assert first.coroutine.endswith("in_library")
    assert "threading.py" in first.stack[-1]


def test_two_callbacks_back_to_back_are_two_holds(loop):
    def first():
        time.sleep(0.3)  # first

    def second():
        time.sleep(0.3)  # second

    async def both():
        loop.call_soon(first)
        loop.call_soon(second)

    pauses, _ = watch(loop, both)
    assert [pause.where for pause in pauses] == [place("first"), place("second")]
    assert min(pause.seconds for pause in pauses) > 0.15


def test_an_overloaded_loop_is_not_called_one_long_hold(loop):
    async def request():
        time.sleep(0.003)  # briefly

    async def burst():
        await asyncio.gather(*(request() for _ in range(100)))

    (pause,), _ = watch(loop, burst)
    assert (pause.coroutine, pause.where) == ("many short callbacks", place("briefly"))


def test_a_long_pass_is_reported_once_and_as_gc(loop):
    async def collects():
        slow_collection(0.3)

    holds, passes = watch(loop, collects)
    assert holds == []
    assert [each.generation for each in passes] == [0]


def test_short_passes_that_add_up_belong_to_gc(loop):
    async def collects():
        for _ in range(6):
            slow_collection(0.04)

    (hold,), passes = watch(loop, collects)
    assert (hold.coroutine, hold.where, passes) == ("garbage collection", "gen=0", [])


def test_a_hold_does_not_include_a_pass_that_is_reported_itself(loop):
    elapsed = []

    async def both():
        start = time.monotonic()
        slow_collection(0.4)
        time.sleep(0.25)  # after the pass
        elapsed.append(time.monotonic() - start)

    (hold,), (collection,) = watch(loop, both)
    assert hold.where == place("after the pass")
    collection_s = (collection.end_ns - collection.start_ns) / 1e9
    assert hold.seconds + collection_s == pytest.approx(elapsed[0], abs=0.09)


def test_a_thread_that_keeps_the_gil_is_not_blamed_on_the_loop(loop):
    async def waits_for_thread():
        start = time.perf_counter()
        sum(range(1_000_000))
        count = int(0.3 / (time.perf_counter() - start) * 1e6)
        await loop.run_in_executor(None, sum, range(count))

    pauses, _ = watch(loop, waits_for_thread)
    assert max(pauses, key=lambda pause: pause.seconds).coroutine == "another thread"


def test_an_idle_or_stopped_loop_is_not_held(loop):
    def idle():
        return asyncio.sleep(0.01)

    assert watch(loop, idle, idle, between=lambda: time.sleep(0.25)) == ([], [])


def test_with_no_work_there_is_no_timer_and_new_work_is_watched_at_once(loop):
    pauses = []
    monitor, running = start_watch(loop, GcLog(), pauses)

    async def request(seconds):
        monitor.work_begins()
        time.sleep(seconds)  # in a request
        monitor.work_ends()
        await asyncio.sleep(0.3)

    loop.run_until_complete(request(0))
    assert monitor._beat is None
    loop.run_until_complete(request(0.3))
    monitor.stop()
    running.result(10)
    assert [pause.where for pause in pauses] == [place("in a request")]
    assert pauses[0].seconds >= 0.275


def test_the_watch_keeps_neither_the_loop_nor_a_thread():
    loop = uvloop.new_event_loop()
    monitor, running = start_watch(loop, GcLog(), [])
    loop.call_soon(monitor.work_begins)
    loop.run_until_complete(asyncio.sleep(0.05))
    loop.close()
    reference = weakref.ref(loop)
    del loop
    running.result(10)
    gc.collect()
    assert reference() is None


BUSY_SERVER = """
import asyncio, json, sys, threading, time, uvloop
from vllm_probe.stalls.garbage import GcLog
from vllm_probe.stalls.loop import LoopWatch

async def main():
    pauses = []
    monitor = LoopWatch(asyncio.get_running_loop(), 0.2, GcLog(), pauses.append)
    threading.Thread(target=monitor.run, daemon=True).start()
    monitor.work_begins()
    print(flush=True)
    done = asyncio.ensure_future(asyncio.to_thread(sys.stdin.read))
    while not done.done():
        time.sleep(0.005)
        await asyncio.sleep(0)
    print(json.dumps([pause.where for pause in pauses]))

uvloop.run(main())
"""


@pytest.mark.parametrize(("seconds", "places"), [(0.8, []), (1.5, ["the host"])])
def test_a_suspended_process_blames_no_code_and_exits_without_stop(seconds, places):
    with subprocess.Popen(
        [sys.executable, "-c", BUSY_SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        time.sleep(0.1)
        server.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        server.send_signal(signal.SIGCONT)
        time.sleep(0.4)
        assert json.loads(server.communicate(timeout=30)[0]) == places


def test_a_suspension_that_begins_while_the_sampler_is_awake_is_one_too():
    stop_in_the_sampler = """
    usage, calls = monitor._usage, itertools.count()
    monitor._usage = lambda: (next(calls) == 3 and signal.raise_signal(signal.SIGSTOP)) or usage()
    threading.Thread("""
    program = BUSY_SERVER.replace("\n    threading.Thread(", stop_in_the_sampler)
    command = [sys.executable, "-c", f"import itertools, signal{program}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        os.waitpid(server.pid, os.WUNTRACED)
        time.sleep(1.5)
        server.send_signal(signal.SIGCONT)
        time.sleep(0.6)
        assert json.loads(server.communicate(timeout=30)[0]) == ["the host"]
