"""Advice that reads the error and its log: the frames, the message, the vendor and the figures."""

import pytest

from tests.unit.crash.launches import state
from tests.unit.crash.test_causes import CARD, TENSORS
from tests.unit.crash.test_explain import API, ENGINE, OOM, logged, of_log, run, verdict
from vllm_probe.crash.brief import brief, tagged
from vllm_probe.crash.parts import CORE, FEATURES, OPTIONS
from vllm_probe.crash.serving import error_bundle
from vllm_probe.formats.releases import FLAGS, names_in

UNKNOWN = "IndexError: list index out of range"
DRAFTS, FORWARD = "vllm/v1/spec_decode/eagle.py:propose", "vllm/model_executor/models/a.py:forward"
COMPILED = "vllm/compilation/cuda_graph.py:__call__"
ILLEGAL = "error: an illegal memory access was encountered"


def started(version="0.26.0", **arguments):
    texts = f"vLLM API server version {version}", f"non-default args: {arguments}"
    return logged(API, *texts, level="INFO")


def frames(*places):
    pairs = (place.split(":") for place in places)
    return [f'  File "/v/site-packages/{file}", line 7, in {function}' for file, function in pairs]


def raised(error, *places):
    heading = "EngineCore failed to start.", "Traceback (most recent call last):"
    return logged(ENGINE, *heading, *frames("vllm/v1/engine/core.py:a", *places), error)


def flags(*parts):
    """The flags and variables that each sentence of advice names."""
    return [names_in(sentence) for sentence in of_log(*parts)["advice"]]


def test_the_table_of_releases_has_every_flag_of_a_part():
    sentences = [*(each for part in FEATURES + CORE for each in part.advice), *OPTIONS.values()]
    assert set(names_in(" ".join(sentences))) <= set(FLAGS)


def test_an_unknown_error_has_its_frames_its_package_and_its_part():
    log = started() + raised(UNKNOWN, COMPILED, DRAFTS, "triton/runtime/jit.py:run")
    found = of_log(log)
    assert (found["cause"], found["package"]) == (None, "triton")
    assert found["raised_at"] == found["frames"][-1] == "triton/runtime/jit.py:7 in run"
    assert found["doing"] == "decoding speculatively"
    assert flags(log)[:2] == [["--speculative-config"], ["--enforce-eager"]]
    output = run("-", stdin="\n".join(log)).stdout
    assert {"IndexError", "triton"} < set(output.splitlines()[0].split())
    assert "eagle.py:7 in propose" in output


def test_the_frames_are_those_of_the_quoted_exception():
    chain = "The above exception was the direct cause of the following exception:"
    outer = logged(ENGINE, chain, "Traceback (most recent call last):", *frames("a/b.py:c"))
    found = of_log(raised(OOM, FORWARD), outer, logged(ENGINE, "RuntimeError: it failed"))
    assert found["raised_at"].endswith("in forward")


@pytest.mark.parametrize(
    ("place", "version", "flag"),
    [
        (DRAFTS, "0.6.3", "--speculative-model"),
        ("vllm/lora/layers/base.py:apply", "0.26.0", "--enable-lora"),
        ("lmcache/v1/engine.py:store", "0.26.0", "--kv-transfer-config"),
        ("xgrammar/matcher.py:fill", "0.10.2", "--guided-decoding-backend"),
        ("xgrammar/matcher.py:fill", "0.26.0", "--structured-outputs-config"),
        ("vllm/multimodal/registry.py:a", "0.11.0", "--limit-mm-per-prompt"),
        ("vllm/multimodal/registry.py:a", "0.26.0", "--language-model-only"),
        ("vllm/v1/attention/backends/a.py:build", "0.11.0", "VLLM_ATTENTION_BACKEND"),
        ("flashinfer/gemm/base.py:a", "0.26.0", "--linear-backend"),
        ("flashinfer/autotuner.py:a", "0.26.0", "--enable-flashinfer-autotune"),
        ("aiter/ops/norm.py:a", "0.26.0", "VLLM_ROCM_USE_AITER"),
    ],
)
def test_the_feature_to_turn_off_has_the_flag_of_that_release(place, version, flag):
    assert flags(started(version), raised(UNKNOWN, COMPILED, place))[0] == [flag]


def test_what_is_off_already_is_not_advised():
    assert flags(started(enforce_eager=True), raised(UNKNOWN, COMPILED)) == [[]]


def test_with_no_feature_in_the_frames_the_servers_options_are_suspected():
    start = started(speculative_config={"method": "mtp"}, kv_cache_dtype="fp8", enable_lora=False)
    assert flags(start, raised(UNKNOWN, FORWARD))[0] == ["--speculative-config", "--kv-cache-dtype"]


def test_with_no_option_either_the_defaults_of_that_part_are():
    log = started() + raised(UNKNOWN, "vllm/v1/core/sched/scheduler.py:schedule")
    assert flags(log)[:2] == [["--async-scheduling"], ["--enable-prefix-caching"]]


def test_a_kernels_fault_suspects_the_servers_options_first():
    log = started(speculative_config={"method": "mtp"}) + raised(f"RuntimeError: CUDA {ILLEGAL}")
    assert flags(log)[:2] == [["--speculative-config"], ["--enforce-eager"]]


def test_a_bare_assertion_is_judged_by_its_code():
    *log, error = raised("AssertionError", FORWARD)
    found = of_log(started(), log, logged(ENGINE, "    assert draft_count > 0", "    ^^^"), [error])
    assert found["raised_at"].endswith("in forward: assert draft_count > 0")
    assert names_in(found["advice"][0]) == ["--speculative-config"]


def test_an_error_that_only_points_to_another_blames_no_feature():
    echo = raised(
        "RuntimeError: Engine core initialization failed. See root cause above.", COMPILED
    )
    assert not any(flags(started(enable_lora=True), echo))
    assert "dmesg" in " ".join(of_log(started(), echo)["advice"])


def test_an_unknown_error_that_fails_every_request_has_its_place():
    ready = [f"{API}INFO:     Application startup complete."]
    error = logged(API, "Traceback (most recent call last):", *frames("starlette/a.py:b"))
    error += logged(API, *frames("vllm/tool_parsers/a.py:parse"), UNKNOWN)
    answer = [f'{API}INFO:     10.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" 500 Error']
    found = of_log(started(), ready, (error + answer) * 3)
    assert (found["kind"], found["cause"], found["package"]) == (None, "refused", "vllm")
    assert "--tool-call-parser" in found["advice"][0]


def test_a_bundle_of_an_unknown_error_has_the_same_advice(folder):
    with pytest.raises(IndexError) as caught:
        exec(compile("(lambda: [][0])()", "/v/site-packages/vllm/lora/a.py", "exec"))
    bundle = error_bundle(folder.origin, state(1), caught.value)
    folder.write(bundle, 0)
    found = verdict(folder.path)
    assert (found["package"], names_in(found["advice"][0])) == ("vllm", ["--enable-lora"])
    assert "--enable-lora" in brief(bundle, None)


def test_the_probes_summary_of_an_unknown_error_gets_the_logs_frames():
    summary = tagged({"error": {"kind": "other", "type": "IndexError", "message": "<redacted>"}})
    found = of_log(started(), logged(ENGINE, summary), raised(UNKNOWN, DRAFTS))
    assert found["evidence"] == "IndexError: <redacted>"
    assert names_in(found["advice"][0]) == ["--speculative-config"]


@pytest.mark.parametrize(
    ("message", "cure"),
    [
        ("No FP8 MoE backend supports it. To force one, please set VLLM_FORCE_A=1.", "FORCE_A=1"),
        ("The state must be wider. Fix it by passing `--state-dtype float32`.", "--state-dtype"),
        ("It is too small. Please increase `block_count`.", "block_count"),
        ("The format is too new. Please update the toolkit.", "toolkit"),
        ("It is not done yet. Please try to open an issue.", None),
        ("It broke. For debugging consider passing CUDA_LAUNCH_BLOCKING=1.", None),
        ("It cannot be used when `a_b` is set to 3.", None),
        ("a is greater than the derived max_model_len. Set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1", None),
        ("9 GiB KV cache is needed. Try --kv-cache-memory 9.", None),
        ("It contains custom code. Please pass --trust-remote-code.", None),
    ],
)
def test_a_cure_that_the_message_names_comes_first(message, cure):
    first = of_log(started(), raised(f"ValueError: {message}"))["advice"][0]
    assert cure in first if cure else message.split(". ")[-1] not in first


@pytest.mark.parametrize(
    ("version", "line", "error"),
    [
        ("0.26.0", "INFO 01-02 03:04:05 [rocm.py:3] Using a backend", f"CUDA {ILLEGAL}"),
        ("0.26.0", "", f"HIP {ILLEGAL}"),
        ("0.26.0+rocm700", "", f"CUDA {ILLEGAL}"),
    ],
)
def test_an_amd_gpu_gets_amds_tools(version, line, error):
    advice = " ".join(of_log(started(version), [line], raised(f"RuntimeError: {error}"))["advice"])
    assert "AMD_SERIALIZE_KERNEL" in advice
    assert "CUDA_LAUNCH_BLOCKING" not in advice


def test_a_mention_of_rocm_does_not_make_it_the_vendor():
    probing = "WARNING 01-02 03:04:05 [rocm.py:3] Failed to import from amdsmi"
    found = of_log(started(), [probing], raised(f"{OOM} The ROCm kernel was not chosen."))
    assert "nvidia-smi" in " ".join(found["advice"])


@pytest.mark.parametrize(
    ("weights_gib", "tensors_gib", "cause"),
    [
        (22, 23, "weights_fill_the_gpu"),
        (8, 22, "out_of_memory_in_warm_up"),
        (8, 9, "gpu_in_use"),
    ],
)
def test_the_figures_say_what_fills_the_gpu(weights_gib, tensors_gib, cause):
    loaded = logged(ENGINE, f"Model loading took {weights_gib} GiB memory", level="INFO")
    error = f"{OOM} {CARD} {TENSORS.replace('9', str(tensors_gib))}"
    assert of_log(started(), loaded, raised(error))["cause"] == cause
