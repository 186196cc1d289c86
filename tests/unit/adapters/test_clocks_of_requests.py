"""Waits that are read from two clocks: a request's arrival, and a token's way out."""

import time

import pytest

from tests.rig import ProbedWorker, read_series
from vllm_probe.adapters.requests import Arrivals
from vllm_probe.formats import layout
from vllm_probe.timing.clocks import HostClock


@pytest.mark.parametrize("step_s", [3600, -3600, 2, -2])
def test_setting_the_wall_clock_changes_no_wait(step_s):
    arrivals, wall_s, monotonic_us = Arrivals(), time.time(), time.perf_counter_ns() // 1000

    def waited_s(arrived_s, taken_s):
        """The clock is set at 10 s."""
        arrival_s, now_s = (wall_s + s + step_s * (s >= 10) for s in (arrived_s, taken_s))
        return arrivals.waited_us(arrival_s, now_s, monotonic_us + round(taken_s * 1e6)) / 1e6

    cases = (8, 9), (9.8, 10.1), (9.9, 10.2), (10.1, 10.3), (20, 27)
    assert [waited_s(*case) for case in cases] == pytest.approx([1, 0.3, 0.3, 0.2, 7], abs=0.05)


@pytest.mark.parametrize("other_clock_s", [0, 5000, -50])
def test_only_late_deliveries_are_saved_whatever_the_engines_clock(tmp_path, other_clock_s):
    with ProbedWorker(HostClock(), tmp_path) as worker:
        deliveries = worker.agent.deliveries
        deliveries.share_clock = not other_clock_s
        for number, late_s in enumerate([0.001] * 50 + [2, 0.001, 0.001]):
            deliveries.handed_on(0, 100 + other_clock_s + 3 * number, 4, 100 + 3 * number + late_s)
        worker.save()
        rows = read_series(worker.folder, layout.DELIVERIES)
        assert [row["late_us"] / 1e6 for row in rows] == pytest.approx([2, 0], abs=0.01)
        assert worker.metric("delay_seconds_total", "api_server") == pytest.approx(8, abs=0.05)
