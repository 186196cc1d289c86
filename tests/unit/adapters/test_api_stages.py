"""A request's stages in the API server, as the engine reads them. The clock is simulated."""

import asyncio
from types import SimpleNamespace

import pytest

from vllm_probe.adapters import api_stages, table
from vllm_probe.agent import api_times
from vllm_probe.agent.api_times import BEFORE_STAMP, PostedTimes, Stages, post_sending
from vllm_probe.agent.segment import Segment
from vllm_probe.formats.request import RequestRow

CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(is_multimodal_model=True),
    parallel_config=SimpleNamespace(data_parallel_size=1),
)


class Clock:
    now_s = 1000.0

    def time(self):
        return self.now_s

    monotonic = time

    async def spend(self, seconds, *inner):
        self.now_s += seconds
        await asyncio.gather(*inner)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(api_times, "time", clock := Clock())
    return clock


@pytest.fixture
def memory():
    segment = Segment.private()
    peers = SimpleNamespace(members=lambda: [SimpleNamespace(segment=segment)])
    return segment.api_us, PostedTimes(peers)


def test_each_moment_goes_to_the_innermost_stage(clock, memory):
    times, posted = memory
    timed = {entry: wrap(clock.spend) for entry, wrap in api_stages.wrappers(CONFIG)}

    async def serve():
        api_stages.current_stages.set(stages := Stages())
        await clock.spend(0.25)
        arrival_s = clock.now_s
        await timed[table.APPLY_TEMPLATE](0.5, *(timed[table.FETCH_MEDIA](1) for _ in range(2)))
        await timed[table.TOKENIZE](4)
        await clock.spend(8)
        post_sending(times, arrival_s, stages)
        return arrival_s

    arrival_s, row = asyncio.run(serve()), RequestRow("", 0, "", 0, 0, 10**8, 0, 0, 0, "")
    posted.fill_in(row, arrival_s, posted.get(arrival_s, BEFORE_STAMP))
    assert (row.sent_us, row.api_us) == (14_750_000, (250_000, 500_000, 4_000_000, 2_000_000))


def test_a_later_turn_of_one_http_request_has_not_been_read_for_that_long(clock, memory):
    (times, posted), stages = memory, Stages()
    for turn_s in (1001, 1030):
        clock.now_s = turn_s
        post_sending(times, turn_s, stages)
    assert [posted.get(turn_s, BEFORE_STAMP) for turn_s in (1001, 1030)] == [10**6, None]


def test_an_error_in_a_stage_passes_through(clock):
    async def refuse():
        api_stages.current_stages.set(Stages())
        await dict(api_stages.wrappers(CONFIG))[table.TOKENIZE](clock.spend)("too long")

    with pytest.raises(TypeError):
        asyncio.run(refuse())
