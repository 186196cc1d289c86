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
