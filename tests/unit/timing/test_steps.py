"""Automatic forwards on the simulated device."""

import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig import Rig
from tests.simulated_cuda import SimulatedCuda
from vllm_probe.timing import steps, tape
from vllm_probe.timing.clocks import cuda_clock
from vllm_probe.timing.ring import DETAIL, ROWS, Batch
from vllm_probe.timing.steps import EXECUTE_EDGE, SAMPLE_EDGE
from vllm_probe.timing.tally import Timeline, tally
from vllm_probe.timing.tape import CLOSE, OPEN, Edge, make_timer


@pytest.fixture
def cuda():
    return SimulatedCuda()


@pytest.fixture
def rig(cuda):
    with Rig(cuda) as rig:
        yield rig


def times(record, key):
    return {name: region[key] for name, region in record["regions"].items()}


def test_a_forward_is_read_once_the_device_has_finished_and_never_waited_for(cuda, rig):
    def model():
        cuda.kernel(1)
        with make_timer("outer"):
            cuda.kernel(2)
            with make_timer("inner"), make_timer("outer"):
                cuda.kernel(4)

    rig.step(model)
    assert rig.read() == []
    cuda.run(5)
    assert rig.read() == []
    cuda.run()
    (record,) = rig.read()
    assert times(record, "total_ms") == {
        "step.execute": 7,
        "model.forward": 7,
        "outer": 6,
        "inner": 4,
    }
    assert times(record, "self_ms") == {
        "step.execute": 0,
        "model.forward": 1,
        "outer": 2,
        "inner": 4,
    }
    assert (record["event_count"], record["metadata"]["clock"], cuda.waits) == (4, "cuda", 0)


def test_events_are_used_again_and_gaps_stay_right(cuda, rig):
    gaps, made = [], cuda.events_made
    for idle_ms in range(ROWS + 100):
        cuda.kernel(idle_ms)
        rig.step(cuda.kernel, 3)
        cuda.run()
        gaps += [record["metadata"].get("device_gap_us") for record in rig.read()]
    assert gaps == [None, *range(1000, (ROWS + 100) * 1000, 1000)]
    assert cuda.events_made == made


def test_a_reader_thread_selects_the_device_first(cuda, rig):
    rig.step(cuda.kernel, 3)
    cuda.run()
    records = []
    thread = threading.Thread(target=lambda: records.extend(rig.read()))
    thread.start()
    thread.join()
    assert (len(records), rig.lost) == (1, [])


def test_a_failed_forward_uses_its_step_and_leaves_nothing_else(cuda, rig):
    error = KeyError("the model's own")

    def failing():
        with make_timer("doomed"):
            cuda.kernel(50)
            raise error

    rig.step(cuda.kernel, 1)
    with pytest.raises(KeyError) as caught:
        rig.step(failing)
    rig.step(cuda.kernel, 1)
    cuda.run()
    _, after = rig.read()
    assert caught.value is error
    assert (after["metadata"]["step"], "doomed" in after["regions"]) == (2, False)
    assert "device_gap_us" not in after["metadata"]


def test_a_device_fault_never_raises_out_of_a_timer(cuda, rig):
    def model():
        cuda.fault = "an illegal memory access was encountered"
        return "output"

    assert rig.step(model) == "output"
    assert rig.read() == []
    assert "illegal memory access" in str(rig.lost[0])


def test_timers_are_inert_and_the_reader_stays_away_during_a_capture(cuda, rig):
    graph = cuda.CUDAGraph()

    def capture():
        with cuda.graph(graph), make_timer("captured"):
            cuda.kernel(5)
            assert rig.read() == []

    # Enough to leave events in the pool.
    for _ in range(3):
        rig.step(cuda.kernel, 1)
    cuda.run()
    rig.read()
    rig.step(cuda.kernel, 1)
    cuda.run()
    rig.step(capture)
    cuda.run()
    assert [set(record["regions"]) for record in rig.read()] == [
        {"step.execute", "model.forward"}
    ] * 2
    assert graph.nodes == [5]


def test_unread_forwards_are_capped_and_steps_keep_counting(cuda, rig):
    for _ in range(steps.MAX_UNREAD + 3):
        rig.step(cuda.kernel, 1)
    cuda.run()
    assert (len(rig.read()), rig.steps.dropped) == (steps.MAX_UNREAD, 3)
    rig.step(cuda.kernel, 1)
    cuda.run()
    assert rig.read()[0]["metadata"]["step"] == steps.MAX_UNREAD + 3


def test_a_forward_with_too_many_regions_is_dropped_and_not_cut_short(cuda, rig):
    def model():
        for _ in range(tape.MAX_REGIONS + 1):
            with make_timer("many"):
                pass

    rig.step(model)
    cuda.run()
    assert (rig.read(), rig.lost) == ([], [None])


@pytest.mark.parametrize(("every", "expected"), [(128, [*range(16), 127, 255]), (0, [])])
def test_detail_is_chosen_for_each_phase_apart(rig, every, expected):
    rig.steps.detail_every = every
    chosen = {"prefill": [], "decode": []}
    for turn in range(300):
        for phase, turns in chosen.items():
            rig.steps.begin(Batch(phase), 0)
            turns += [turn] * (rig.steps.ring.row(0).timing == DETAIL)
    assert chosen == {"prefill": expected, "decode": expected}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans(), st.integers(0, 50)), max_size=30))
def test_self_times_add_up_whatever_the_order_of_marks_and_times(moves):
    marks = [(Edge(OPEN if opens else CLOSE, name), 0, ms) for name, opens, ms in moves]
    closings = [(Edge(CLOSE, name), 0, 50) for name in "abc" * len(moves)]
    marks = [(Edge(OPEN, "all"), 0, 0), *marks, *closings, (Edge(CLOSE, "all"), 0, 60)]
    regions = tally(Timeline(*zip(*marks, strict=True)))
    assert sum(self_ns for _, _, self_ns, *_ in regions.values()) == 60
    assert all(0 <= self_ns <= total_ns for _, total_ns, self_ns, *_ in regions.values())


def two_halves(cuda, rig, times_ms, inside_model=bool):
    """A step whose device work is before, in and after the model, between the halves, and last."""
    before, in_model, after, between, sampling = (partial(cuda.kernel, ms) for ms in times_ms)

    def execute():
        before()
        rig.steps.run_model("full", 16, lambda: (in_model(), inside_model()), (), {})
        after()

    rig.steps.begin(Batch("decode", 1, 0, 1), time.perf_counter_ns())
    rig.steps.run(EXECUTE_EDGE, execute, (), {})
    between()
    rig.steps.run(SAMPLE_EDGE, sampling, (), {})
    rig.steps.finish()
    cuda.run()
    (record,) = rig.read()
    return record


def test_device_time_between_the_halves_is_counted_apart(cuda, rig):
    record = two_halves(cuda, rig, (1, 2, 4, 8, 16))
    assert times(record, "total_ms") == {"model.forward": 2, "step.execute": 7, "step.sample": 16}
    facts = record["metadata"]
    assert (facts["sample_gap_us"], facts["graph"], facts["padded_tokens"]) == (8000, "full", 16)
    assert facts["prepare_us"] == 1000


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.tuples(*[st.integers(0, 40)] * 5))
def test_a_row_alone_gives_the_same_record_as_one_with_a_tape(times_ms):
    def count():
        tape.current.get().count("hit", {})

    cuda = SimulatedCuda()
    with Rig(cuda) as rig:
        plain, taped = (two_halves(cuda, rig, times_ms, inside) for inside in (bool, count))
    assert (plain["counters"], taped["counters"]) == ([], [{"name": "hit", "count": 1}])
    for key in ("count", "total_ms", "self_ms"):
        assert list(times(plain, key).items()) == list(times(taped, key).items())
    for key in ("event_count", "model_forward_event_count"):
        assert plain[key] == taped[key]


def test_a_model_called_twice_counts_twice_and_one_inside_itself_once(cuda, rig):
    def model(call):
        return rig.steps.run_model("none", 1, call, (), {})

    def execute():
        model(lambda: model(partial(cuda.kernel, 1)))
        cuda.kernel(2)
        model(partial(cuda.kernel, 4))

    rig.steps.begin(Batch("decode"), time.perf_counter_ns())
    rig.steps.run(EXECUTE_EDGE, execute, (), {})
    rig.steps.finish()
    cuda.run()
    (record,) = rig.read()
    assert times(record, "self_ms") == {"model.forward": 5, "step.execute": 2}
    assert record["model_forward_event_count"] == 2


def test_a_plain_forward_costs_one_query(cuda, rig, monkeypatch):
    queried, query = [], cuda.Event.query
    monkeypatch.setattr(cuda.Event, "query", lambda event: queried.append(event) or query(event))
    two_halves(cuda, rig, (1, 1, 1, 1, 1))
    assert queried == [rig.steps.events[0][SAMPLE_EDGE + 1]]


def test_the_clock_uses_the_events_that_find_their_stream_natively(cuda):
    native = SimpleNamespace(cuda=cuda, accelerator=None, Event=lambda *args, **kw: (args, kw))
    assert cuda_clock(native, 0).new_event() == (("cuda",), {"enable_timing": True})
    assert isinstance(cuda_clock(SimpleNamespace(cuda=cuda), 0).new_event(), cuda.Event)
