"""Under torch.compile: as the CPU platform compiles, and with the GPU's pipeline."""

import gzip
import json
import re
import signal
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest

from tests.serving import checks
from tests.serving.server import ROOT, Server, probe_command, probe_json

GPU_PIPELINE = {"PYTHONPATH": ROOT / "tests/serving/gpu_compile", "VLLM_SERVER_DEV_MODE": 1}
DELAY_MS = 100
DENSE_REGIONS = ("layer.full_attn", "full_attn.attention", "layer.mlp", "layer.norms")


def compiled(folder, *arguments, version="0.32", **variables):
    variables |= {"TORCH_COMPILE_DISABLE": None, "VLLM_CACHE_ROOT": folder / "cache"}
    return Server(version, folder, *arguments, eager=False, **variables)


def cache_entries(folder):
    """The folders are named by a hash of the configuration, and Python code by a hash of itself.

    A C++ kernel counts by its text: with or without the probe, a launch may build one of them
    again under another name.
    """
    paths = list((folder / "cache").rglob("*"))
    kernels = {path.read_text() for path in paths if path.suffix == ".cpp"}
    return kernels | {path for path in paths if path.suffix == ".py" or path.name == "model"}


def assert_cache_has_no_probe(folder):
    files = [path for path in (folder / "cache").rglob("*") if path.is_file()]
    assert cache_entries(folder)
    assert not any(b"vllm_probe" in path.read_bytes() for path in files)


def counters(server):
    return json.loads(server.request("/collective_rpc", {"method": "compile_counters"}))["results"]


def greedy(server):
    """Long enough to have detail forwards and plain ones."""
    return server.complete(tokens=24, logprobs=1)["choices"]


def assert_layers_are_timed(server, counts):
    answer, records = server.new_records(lambda: greedy(server))
    checks.assert_regions(records, counts)
    assert checks.unattributed_share(records) <= 0.15
    line = re.search(r"Mode: compiled\..*", server.log)[0]
    assert all(name in line for name in counts)
    assert "Not timed" not in line
    checks.assert_no_faults(server)
    return answer


def test_vllms_default_mode_has_records_layers_and_a_summary(tmp_path):
    counts = checks.compiled_counts(4)
    with compiled(tmp_path) as server:
        assert_layers_are_timed(server.ready(), counts)
        summary = probe_json("summary", server.folder)
    assert {row["region"] for row in summary["regions"] if row["phase"] == "decode"} >= {*counts}
    assert_cache_has_no_probe(tmp_path)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """Two launches with the GPU's pipeline: a cold one with the probe, and one without."""
    folder = tmp_path_factory.mktemp("gpu-pipeline")
    with compiled(folder, BI100_PROFILE_INCLUDE_STARTUP=1, **GPU_PIPELINE) as cold:
        warm_up, at_start = cold.ready().records(), counters(cold)
        # Without logprobs, for which vLLM compiles a function of its own.
        cold.complete(tokens=4)
        assert counters(cold) == at_start
        answer = assert_layers_are_timed(cold, checks.compiled_counts(4))
        # Ctrl-C in mid-request.
        cold.start_request(tokens=400, timeout_s=15)
        cold.signal_all(signal.SIGINT)
        cold.process.wait(60)
    assert {record["metadata"]["phase"] for record in warm_up} == {"startup"}
    assert cold.bundles() == []
    checks.assert_explained(cold.folder, None, None)
    with compiled(folder, BI100_PROFILE=0, **GPU_PIPELINE) as off:
        assert greedy(off.ready()) == answer
        found = {"cache": cache_entries(folder), "counters": counters(off)}
    return SimpleNamespace(folder=folder, answer=answer, **found)


@pytest.mark.extended
class TestTheGpusPipelineFromItsCache:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, earlier):
        profiler = json.dumps(
            {"profiler": "torch", "torch_profiler_dir": f"{earlier.folder}/traces"}
        )
        flags = ("dense", "--profiler-config", profiler)
        with compiled(earlier.folder, *flags, BI100_PROFILE_DETAIL_EVERY=2, **GPU_PIPELINE) as on:
            yield on.ready()

    def test_tokens_counters_and_cache_are_as_without_the_probe(self, server, earlier):
        assert assert_layers_are_timed(server, checks.compiled_counts(4)) == earlier.answer
        (own,) = counters(server)
        assert [own] == earlier.counters
        assert (own["num_aot_artifacts_loaded"], own["num_aot_compiles"]) == (1, 0)
        assert cache_entries(earlier.folder) == earlier.cache
        assert_cache_has_no_probe(earlier.folder)

    def test_a_delay_in_the_mlp_lands_there(self, server):
        def median_ms():
            _, records = server.new_records(lambda: greedy(server))
            regions = [record["regions"] for record in records if record["metadata"]["detail"]]
            return {name: median(each[name]["self_ms"] for each in regions) for name in regions[0]}

        before, delay = median_ms(), server.cwd / "delay_s"
        delay.write_text(str(DELAY_MS / 1000))
        try:
            after = median_ms()
        finally:
            delay.unlink()
        added = {name: after[name] - before[name] for name in before}
        assert added.pop("layer.mlp") == pytest.approx(DELAY_MS, rel=0.1)
        assert max(added.values()) < DELAY_MS / 10

    def test_detail_forwards_carry_vllms_estimates(self, server):
        _, records = server.new_records(lambda: greedy(server))
        for facts in (record["metadata"] for record in records):
            tokens = facts["prefill_tokens"] + facts["decode_tokens"]
            # Four layers of three 256 by 512 matrices, with a multiply and an add for each weight.
            expected = 4 * 3 * 256 * 512 * 2 * tokens if facts["detail"] else None
            assert facts.get("mlp_flops") == expected
        near_limit = probe_json("summary", server.folder)["near_limit"]
        assert near_limit["peak_gb_per_sec"] is None
        assert {row["part"] for row in near_limit["parts"]} == {"step", "attention", "mlp"}

    def test_two_captures_in_a_row_under_load(self, server):
        at_start = counters(server)
        with checks.under_load(server):
            results = [checks.assert_captured(server, DENSE_REGIONS) for _ in range(2)]
        first, second = (result["traces"][0]["file"] for result in results)
        assert first != second
        assert probe_json("summary", first)["regions"] == results[0]["regions"]
        assert b"Input Dims" not in gzip.decompress(Path(first).read_bytes())
        assert counters(server) == at_start
        checks.assert_no_faults(server)

    def test_an_idle_server_is_said_to_be_idle(self, server):
        done = probe_command("capture", server.folder, "--wait", 1)
        assert (done.returncode, done.stdout) == (2, "")
        assert "idle" in done.stderr

    def test_vllms_own_profiler_refuses_a_capture_and_its_trace_is_read(self, server):
        with checks.under_load(server, lengths=(5, 8)):
            server.request("/start_profile", {"empty": True})
            done = probe_command("capture", server.folder)
            server.request("/stop_profile", {"empty": True})
        assert done.returncode == 2
        assert "vLLM's profiler is on" in done.stderr
        summary = probe_json("summary", server.cwd / "traces")
        assert summary["phases"].keys() >= {"decode"}
        calls = {r["region"]: r["calls"] for r in summary["regions"] if r["phase"] == "decode"}
        assert calls["full_attn.attention"] == 4
        assert calls["layer.mlp"] >= 2 * 4


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "layers", "block", "tp"),
    [("moe", 2, "layer.moe", 2), ("moe", 2, "layer.moe", 1), ("dense", 4, "layer.mlp", 2)],
)
def test_layers_and_a_capture_on_every_rank(tmp_path, model, layers, block, tp):
    with compiled(tmp_path, model, "-tp", tp) as server:
        counts = checks.compiled_counts(layers, feed_forward=block, tp=tp)
        assert_layers_are_timed(server.ready(), counts)
        with checks.under_load(server):
            regions = ["layer.full_attn", block, *["tp.all_reduce"] * (tp > 1)]
            result = checks.assert_captured(server, regions, ranks=tp)
        checks.assert_no_faults(server)
    traced = [
        [step["step"] for step in json.loads(gzip.decompress(data))["vllm_probe"]["steps"]]
        for data in (Path(trace["file"]).read_bytes() for trace in result["traces"])
    ]
    assert traced == traced[:1] * tp


@pytest.mark.extended
@pytest.mark.parametrize("version", ["0.10.2", "0.11.2", "0.19.1"])
def test_layers_and_a_capture_on_older_releases(tmp_path, version):
    counts = checks.compiled_counts(4)
    if version == "0.10.2":
        del counts["step.sample"]
    with compiled(tmp_path, version=version) as server:
        assert_layers_are_timed(server.ready(), counts)
        with checks.under_load(server):
            checks.assert_captured(server, ["layer.full_attn", "layer.mlp"])
        checks.assert_no_faults(server)


@pytest.mark.extended
def test_the_cpus_own_pipeline_has_the_same_output_and_cache_on_and_off(tmp_path):
    with compiled(tmp_path) as on:
        answer = assert_layers_are_timed(on.ready(), checks.compiled_counts(4))
    assert_cache_has_no_probe(tmp_path)
    written = cache_entries(tmp_path)
    with compiled(tmp_path, BI100_PROFILE=0) as off:
        assert greedy(off.ready()) == answer
    assert cache_entries(tmp_path) == written


@pytest.mark.extended
def test_without_inductor_the_layers_are_absent_and_the_line_says_why(tmp_path):
    with compiled(tmp_path, VLLM_CPU_CI_ENV=1) as server:
        _, records = server.ready().new_records(server.complete)
        checks.assert_no_faults(server)
    outside = dict.fromkeys(("step.execute", "step.sample", "model.forward", "model.logits"), 1)
    checks.assert_regions(records, outside | {"full_attn.attention": 4})
    assert re.search(r"Not timed: .*layer\.mlp.*no Python code from Inductor", server.log)
