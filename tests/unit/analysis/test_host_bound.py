"""Whether the GPU waits for its host, and which flag is advised for that on which release."""

import re
from pathlib import Path

import pytest

from tests.unit.analysis.workload import serve, summary, write_launch
from vllm_probe.analysis.summary import all_reduce, gpus, late_rank, limits, near_limit, ranks
from vllm_probe.analysis.traces import summary as traces
from vllm_probe.formats.releases import FLAGS, names_in, release_has


@pytest.fixture
def judge(tmp_path):
    def judge(device_ms=4, host_ms=4, said=True, version="0.35.0", flags=None, **server):
        """The device takes so much longer to reach the model, and the host to launch it."""
        records = serve(20, **server)
        for record in records:
            for key in ("total_ms", "self_ms"):
                record["regions"]["step.execute"][key] += device_ms
            record["regions"]["step.execute"]["host_ms"] += host_ms
            record["metadata"] |= {"prepare_us": 200 + 1000 * device_ms} if said else {}
        launch = {"versions": {"vllm": version}, "flags": flags or {}}
        return summary(write_launch(tmp_path, records, **launch))

    return judge


def test_a_device_that_always_waits_while_its_batch_is_prepared_is_host_bound(judge):
    found = judge()
    assert (found["bound"]["verdict"], found["findings"][0]["kind"]) == ("host", "bound")
    assert found["bound"]["device_idle_share"] == pytest.approx(5 / 15, abs=1e-4)


@pytest.mark.parametrize(
    ("device_ms", "host_ms"), [(0, 4), (4, 0)], ids=["the host runs ahead", "the device has work"]
)
def test_a_long_preparation_on_one_side_alone_is_no_wait(judge, device_ms, host_ms):
    assert judge(device_ms, host_ms)["bound"]["verdict"] == "device"


def test_the_preparation_of_a_step_with_a_prefill_may_be_an_encoder(judge):
    mixed = {"phase": "mixed", "prefill_tokens": 600}
    assert judge(plant=lambda step: step.metadata.update(mixed))["bound"]["verdict"] == "device"


@pytest.mark.parametrize(("ms", "verdict"), [(4, None), (0, "device")])
def test_older_records_are_device_bound_only_if_they_leave_no_room_for_a_wait(judge, ms, verdict):
    assert judge(ms, ms, said=False)["bound"]["verdict"] == verdict


IN_TURN = {"async_scheduling": False, "distributed_executor_backend": "mp"}
SMALL_GRAPHS = {"compilation.max_cudagraph_capture_size": 4}


@pytest.mark.parametrize(
    ("version", "flags", "change"),
    [
        ("0.6.3", {"enforce_eager": True}, ("--enforce-eager", False)),
        ("0.11.2", IN_TURN, ("--async-scheduling", True)),
        ("0.11.2", IN_TURN | {"speculative.method": "ngram"}, None),
        ("0.11.2", IN_TURN | {"distributed_executor_backend": "ray"}, None),
        ("0.14.0", IN_TURN, None),
        ("0.1.dev1+gabc", IN_TURN, None),
        ("0.33.0", SMALL_GRAPHS, ("--max-cudagraph-capture-size", 8)),
        ("0.35.0", SMALL_GRAPHS, ("-cc.max_decode_cudagraph_capture_requests", 8)),
        ("0.35.0", {"compilation.max_cudagraph_capture_size": 512}, None),
    ],
)
def test_the_advised_flag_fits_the_release(judge, version, flags, change):
    first = judge(version=version, flags=flags)["findings"][0]
    assert [(each["flag"], each["value"]) for each in first["changes"]] == [change] * bool(change)
    assert all(release_has(version, name) for name in names_in(first["advice"]))


TOKENS = "compilation.max_cudagraph_capture_size"
REQUESTS = "compilation.max_decode_cudagraph_capture_requests"
DECODE_FLAG = "-cc.max_decode_cudagraph_capture_requests"
PEERS = {"data_parallel_size": 2}


@pytest.fixture
def sized(tmp_path):
    def sized(flags, large="none", small="full", *, every=5, gaps_ms=(1, 12), launch=False, v=None):
        """Batches of 8 take 10 ms, and one in `every` has 40 and takes 14 ms. Each has a gap."""

        def plant(step):
            is_large = step.number % every == 2
            step.gap_ms, step.metadata["graph"] = gaps_ms[is_large], large if is_large else small
            if is_large:
                step.requests = step.tokens = 40
                step.ms[0]["layer.mlp"] += 4

        records = serve(100, detail_every=0, plant=plant)
        for record in records:
            if launch and record["metadata"]["requests"] == 40:
                record["regions"]["model.forward"]["host_ms"] = 12.9
        return summary(
            write_launch(tmp_path, records, flags=flags, versions={"vllm": v or "0.35.0"})
        )

    return sized


def changes(result):
    found = [finding for finding in result["findings"] if finding["kind"] == "bound"]
    return [(each["flag"], each["now"], each["value"]) for f in found for each in f["changes"]]


def test_a_few_batches_past_the_graphs_are_judged_by_themselves(sized):
    result = sized({TOKENS: 32}, every=10, v="0.33.0")
    assert result["bound"]["device_idle_share"] < limits.HOST_BOUND_IDLE_SHARE
    assert (result["bound"]["verdict"], result["findings"][0]["kind"]) == ("host", "bound")
    assert changes(result) == [("--max-cudagraph-capture-size", 32, 40)]
    # Their share of the time, the idle share in them, and that in the others.
    assert re.findall(r"\d+%", result["findings"][0]["text"]) == ["21%", "46%", "9%"]


@pytest.mark.parametrize(
    ("flags", "options", "change"),
    [
        ({TOKENS: 8192, REQUESTS: 32}, {"large": "piecewise"}, (DECODE_FLAG, 32, 40)),
        ({TOKENS: 8192, REQUESTS: 32} | PEERS, {"large": "piecewise"}, (DECODE_FLAG, 32, 40)),
        ({TOKENS: 8192}, {"large": "piecewise"}, (DECODE_FLAG, None, 40)),
        ({TOKENS: 32}, {"gaps_ms": (1, 1), "launch": True}, (DECODE_FLAG, None, 40)),
        (
            {TOKENS: 32},
            {"small": "piecewise"},
            ("-cc.max_prefill_cudagraph_capture_tokens", 32, 40),
        ),
    ],
)
def test_host_bound_batches_past_the_graphs_get_larger_graphs(sized, flags, options, change):
    assert changes(sized(flags, **options)) == [change]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        pytest.param({TOKENS: 32}, {"gaps_ms": (1, 2)}, id="not host-bound"),
        pytest.param({TOKENS: 32}, {"every": 50}, id="little of the time"),
        pytest.param({TOKENS: 32}, {"gaps_ms": (12, 12)}, id="as idle inside graphs"),
        pytest.param({TOKENS: 32, "enforce_eager": True}, {"small": "none"}, id="eager"),
        pytest.param({TOKENS: 32, "pipeline_parallel_size": 2}, {}, id="a pipeline"),
        pytest.param({TOKENS: 512} | PEERS, {}, id="a peer has no graph"),
        pytest.param({TOKENS: 512} | PEERS, {"large": "piecewise"}, id="a peer prefills"),
        pytest.param({TOKENS: 512, REQUESTS: 64}, {"large": "piecewise"}, id="it fits"),
        pytest.param({TOKENS: 512}, {"large": "piecewise", "v": "0.33.0"}, id="one limit"),
        pytest.param(
            {TOKENS: 512, "speculative.method": "ngram"}, {"large": "piecewise"}, id="uneven drafts"
        ),
        pytest.param(
            {TOKENS: 512, REQUESTS: 32},
            {"large": "piecewise", "small": "piecewise"},
            id="no full graphs",
        ),
    ],
)
def test_other_steps_outside_graphs_do_not(sized, flags, options):
    assert not [flag for flag, _, _ in changes(sized(flags, **options)) if "graph" in flag]


@pytest.mark.parametrize(
    ("version", "flag"),
    [
        ("0.6.3", None),
        ("0.10.2", "--cuda-graph-sizes"),
        ("0.33.0", "--max-cudagraph-capture-size"),
        ("0.34.0", "-cc.max_prefill_cudagraph_capture_tokens"),
    ],
)
def test_each_release_has_its_own_flag_for_larger_graphs(version, flag):
    assert limits.graph_size_flag(version, "mixed") == flag


def test_the_table_has_every_flag_that_findings_about_gpus_name():
    modules = all_reduce, gpus, late_rank, limits, near_limit, ranks, traces
    text = " ".join(Path(module.__file__).read_text() for module in modules)
    named = {*names_in(text), *re.findall(r"-cc\.\w+", text)}
    assert named - {"--json", "--phase", "--rank"} <= set(FLAGS)
