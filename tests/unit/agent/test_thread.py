"""When the agent's thread runs its tasks, and when it leaves the GIL to others."""

from types import SimpleNamespace

import pytest

from vllm_probe.agent import gil, thread
from vllm_probe.agent.features import Feature


@pytest.fixture
def clock(monkeypatch):
    """It moves only when something sleeps, or when a test moves it."""
    clock = SimpleNamespace(now_s=1000.0, sleeps_s=[])

    def sleep(seconds):
        clock.sleeps_s.append(seconds)
        clock.now_s += seconds

    clock.sleep, clock.monotonic = sleep, lambda: clock.now_s
    clock.perf_counter = clock.monotonic
    monkeypatch.setattr(gil, "time", clock)
    monkeypatch.setattr(gil, "_woke_s", 0.0)
    monkeypatch.setattr(gil, "_turn_began_s", 0.0)
    monkeypatch.setattr(thread, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("pace_s", "expected"), [(0.5, {"other": 20, "quick": 80}), (None, {"other": 40, "quick": 80})]
)
def test_tasks_wait_for_the_one_that_sets_the_pace_and_the_quick_one_does_not(
    clock, monkeypatch, pace_s, expected
):
    runs, feature = {"other": 0, "quick": 0}, Feature("test", pytest.fail)

    def task(name, delay_s):
        runs[name] += 1
        return delay_s

    def poll(timeout_ms):
        clock.sleep(timeout_ms / 1000)
        if clock.now_s >= 1010:
            agent.stop()
        return []

    monkeypatch.setattr(thread.select, "poll", lambda: SimpleNamespace(poll=poll, register=max))
    agent = thread.AgentThread(SimpleNamespace(fd=0, send=bool))
    agent.set_pace(feature, lambda: pace_s, (feature, lambda: task("quick", 0.125)))
    in_this_thread = SimpleNamespace(start=lambda name, run: run())
    agent.start(in_this_thread, bool, (feature, lambda: task("other", 0.25)))
    assert runs == expected


def test_long_work_pauses_between_turns_and_later_only_lets_go(clock):
    gil.begin_turns()
    for _ in range(1000):
        clock.now_s += 0.0002
        gil.give_way()
    assert len(clock.sleeps_s) == 333
    assert clock.sleeps_s[0] > 0 == clock.sleeps_s[-1]
    assert sum(clock.sleeps_s) < 0.05
