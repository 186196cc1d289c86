"""Logs of failed starts and of failures with no exception. Real ones are in tests/serving."""

import json

import pytest

from tests.unit.crash.launches import state
from tests.unit.crash.test_explain import (
    API,
    ENGINE,
    ENGINE_DEAD,
    INIT_FAILED,
    OOM,
    SERVING,
    START,
    STOP,
    TP0,
    TP1,
    died,
    logged,
    of_log,
    run,
    trace,
    verdict,
    worker_error,
)
from vllm_probe.crash.brief import FAILURE_TAG, tagged
from vllm_probe.crash.serving import error_bundle, nan_bundle

READY = [f"{API}INFO:     Application startup complete."]
LOADING = logged(TP0, "Starting to load model m...", level="INFO")
COMPILED = logged(TP0, "torch.compile took 30.00 s in total", level="INFO")
PORT = "OSError: [Errno 98] Address already in use"
NO_BLOCKS = "ValueError: No available memory for the cache blocks."
WAIT = logged(ENGINE, "No available shared memory broadcast block found in 60 s", level="INFO")
SYMBOL = "ImportError: /venv/flash_attn_2_cuda.so: undefined symbol: _ZN3c101aEv"


def uncaught(*exception):
    return trace(*exception, function="<module>")


def failed_engine(*exception):
    return logged(ENGINE, "EngineCore failed to start.", *trace(*exception, function="a"))


def answered(status, path="/v1/chat/completions", method="POST"):
    return [f'{API}INFO:     10.0.0.1:4000 - "{method} {path} HTTP/1.1" {status} Text']


def figures(minute, tokens=0.0, running=2, engine=0):
    return [
        f"{API}INFO 01-02 03:{minute:02}:00 [loggers.py:1] Engine {engine:03}: Avg prompt "
        f"throughput: 0.0 tokens/s, Avg generation throughput: {tokens} tokens/s, "
        f"Running: {running}"
    ]


NO_TOKENS = [line for minute in range(4) for line in figures(minute)]
# The log, and its kind, cause, stage and whether the server was ever ready.
FAILURES = {
    "argparse": (
        [["usage: vllm [-h]", "vllm: error: unrecognized arguments: --fast"]],
        ("other", "unknown_option", "arguments", False),
    ),
    "one line": ([[PORT]], ("other", "port_taken", None, None)),
    "from a web page": ([[PORT.replace(" ", "\xa0")]], ("other", "port_taken", None, None)),
    "no header": ([uncaught(PORT)[1:]], ("other", "port_taken", None, None)),
    "indented": ([[f"    {line}" for line in uncaught(PORT)]], ("other", "port_taken", None, None)),
    "from k9s": (
        [[f"│ {line}   │" for line in uncaught(PORT)]],
        ("other", "port_taken", None, None),
    ),
    "a bare name with no header": (
        [logged(TP0, *trace("AssertionError")[1:])],
        ("other", None, "serving", True),
    ),
    "the stage from the log": (
        [START, LOADING, worker_error(TP0, OOM), INIT_FAILED],
        ("oom", "weights_do_not_fit", "weights", False),
    ),
    "the stage from the frames": (
        [START, LOADING, logged(TP0, "WorkerProc failed", *trace(OOM, function="capture_model"))],
        ("oom", "out_of_memory_in_graphs", "graphs", False),
    ),
    "another rank got further": (
        [START, LOADING, worker_error(TP1, OOM), COMPILED, INIT_FAILED],
        ("oom", "weights_do_not_fit", "weights", False),
    ),
    "a survived error first": (
        [START, trace(SYMBOL, function="has_module"), LOADING, failed_engine(NO_BLOCKS)],
        ("kv_cache", "no_room_for_kv_cache", "weights", False),
    ),
    "a wrapper after its cause": (
        [
            START,
            logged(API, *trace(SYMBOL, function="inspect")),
            uncaught("ValueError: Model architectures ['A'] failed to be inspected."),
        ],
        ("other", "built_for_another_torch", "arguments", False),
    ),
    "no GPUs in Ray": (
        [START, logged("", "Waiting for creating a placement group", level="INFO"), STOP],
        ("other", "ray_lacks_gpus", "workers", False),
    ),
    "no tokens": ([START, READY, NO_TOKENS, STOP], ("hang", "hang", "serving", True)),
    "one engine of two": (
        [READY, *(figures(n) + figures(n, 9.0, engine=1) for n in range(4))],
        ("hang", "hang", "serving", True),
    ),
    "waits": ([READY, figures(0), WAIT * 3], ("hang", "hang", "serving", True)),
    "Slurm": (
        [SERVING, ["slurmstepd: error: *** JOB 1 ON a CANCELLED AT 1 DUE TO TIME LIMIT ***"], STOP],
        ("worker_died", "time_limit", "serving", True),
    ),
    "Slurm's memory limit": (
        [START, LOADING, ["slurmstepd: error: Detected 1 oom_kill event in StepId=1.batch."]],
        ("oom", "host_out_of_memory", "weights", False),
    ),
    "the shell": ([START, LOADING, ["Killed"]], ("worker_died", "killed", "weights", False)),
    "beside a live server": (
        [uncaught("RuntimeError: Failed to infer device type"), SERVING, STOP],
        ("other", "no_gpu", None, False),
    ),
    "a restart that fails as it imports": (
        [START, SERVING, STOP, uncaught(SYMBOL)],
        ("other", "built_for_another_torch", "arguments", False),
    ),
    "after many errors of requests": (
        [READY, logged(API, "ValueError: bad") * 600, worker_error(TP0, OOM)],
        ("oom", "out_of_memory", "serving", True),
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_failures(name):
    parts, expected = FAILURES[name]
    found = of_log(*parts)
    assert found["status"] == "failed"
    assert (found["kind"], found["cause"], found["stage"], found["ready"]) == expected


CONCERNS = {
    "ends in start-up": ([START, LOADING, COMPILED, WAIT], "ends_in_startup"),
    "an optional import": (
        [START, LOADING, ["Module a was found but failed to import"], uncaught(SYMBOL)],
        "ends_in_startup",
    ),
    "torch's own warning": (
        [START, LOADING, [f"[rank0]:W0102 03:04:05.6 7 a.py:1] {t}" for t in uncaught(SYMBOL)]],
        "ends_in_startup",
    ),
    "stopped in start-up": ([START, LOADING, STOP], "stopped_in_startup"),
    "no key": ([READY, answered(200, "/health", "GET"), answered(401) * 3], "wrong_api_key"),
    "no template": (
        [READY, logged(API, *trace("ValueError: must provide a chat template", function="a"))],
        "no_chat_template",
    ),
    "some refused": ([START, READY, answered(400) * 5, answered(200)], None),
    "a scanner": ([START, READY, answered(404, "/login") * 5], None),
    "a long prefill": ([READY, NO_TOKENS, figures(4, 9.0)], None),
    "idle": ([READY, *(figures(minute, running=0) for minute in range(9))], None),
    "far apart": ([READY, figures(0), figures(30)], None),
    "an idle worker waits": ([SERVING, [line.replace(ENGINE, TP1) for line in WAIT * 5]], None),
    "a slow compile": ([START, LOADING, WAIT * 5, READY], None),
    "cancelled by hand": (
        [SERVING, ["slurmstepd: error: *** JOB 1 ON a CANCELLED AT 1 ***"]],
        None,
    ),
    "a script": ([logged("", "non-default args: {}", "init engine (a) took", level="INFO")], None),
}


@pytest.mark.parametrize("name", CONCERNS)
def test_what_is_no_failure(name):
    parts, cause = CONCERNS[name]
    found = of_log(*parts)
    assert (found["kind"], found["cause"]) == (None, cause)
    assert found["status"] != "failed"


def test_a_message_is_shown_whole_and_no_further():
    message = [
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig",
        "  Value error, attention heads (28) must be divisible by tensor parallel size (3). "
        "[type=value_error, input_value=ArgsKwargs(), input_type=ArgsKwargs]",
        "    For further information visit https://errors.example/v",
        "/usr/lib/resource_tracker.py:254: UserWarning: out of memory is not the matter",
    ]
    start = logged(API, "non-default args: {'tensor_parallel_size': 3}", level="INFO")
    found = of_log(start, uncaught(*message))
    assert found["evidence"].endswith("by tensor parallel size (3).")
    assert "(now 3) that divides 28: 1, 2, 4, 7, 14." in found["advice"][0]


def test_an_unknown_error_is_quoted_with_its_stage():
    wrapper = "RuntimeError: The following operation failed in the TorchScript interpreter."
    log = START + LOADING + failed_engine(wrapper, *["  source"] * 30, "RuntimeError: status=7")
    found = of_log(log)
    assert (found["evidence"], found["cause"]) == ("RuntimeError: status=7", None)
    assert found["stage"] == "weights"
    assert "vLLM was loading the weights." in run("-", stdin="\n".join(log)).stdout


def test_each_start_has_its_outcome():
    found = of_log(START, LOADING, START, uncaught(PORT), START, READY, START, READY, STOP)
    assert found["cause"] == "port_taken"
    outcomes = [(each["cause"], each["ready"], each["status"]) for each in found["other_launches"]]
    assert outcomes == [
        ("ends_in_startup", False, "unknown"),
        (None, True, "unknown"),
        (None, True, "stopped"),
    ]


def test_the_probes_sentences_may_be_reworded(folder):
    def of_tag(bundle, *after):
        return of_log(SERVING, logged(TP1, "Quelque chose", tagged(bundle)), *after)

    found = of_tag(error_bundle(folder.origin, state(1), RuntimeError(OOM)))
    assert (found["kind"], found["rank"], found["cause"]) == ("oom", 1, "out_of_memory")
    assert of_tag(nan_bundle(folder.origin, state(1), "a"))["status"] == "degraded"
    hang = {"event": "hang", "error": {"kind": "hang", "message": "Bloqué"}}
    finished = logged(TP0, f'Fini. {FAILURE_TAG}{{"event": "finished"}}', level="WARNING")
    assert (of_tag(hang)["kind"], of_tag(hang, finished)["kind"]) == ("hang", None)


def test_a_bundle_uses_the_same_table(folder):
    folder.write(error_bundle(folder.origin, state(1), OSError(28, "No space left on device")), 0)
    found = verdict(folder.path)
    assert (found["kind"], found["cause"]) == ("other", "disk_full")
    assert "df -h" in found["advice"][0]


@pytest.mark.parametrize("fence", ["{}", "It died:\n\n```json\n{}\n```\nThanks.\n"])
def test_a_bundle_with_sorted_keys_or_in_markdown(folder, fence):
    bundle = error_bundle(folder.origin, state(1), MemoryError("a"))
    found = verdict("-", stdin=fence.replace("{}", json.dumps(bundle, sort_keys=True, indent=1)))
    assert (found["kind"], found["rank"]) == ("oom", 1)


@pytest.mark.parametrize("content", [b"Dear diary\n", bytes(range(256)) * 9, b'{"a": 1}'])
def test_what_is_no_log_gets_no_verdict(content):
    result = run("-", stdin=content)
    assert result.exit_code == 2
    assert "has no line of a vLLM log" in result.output


def test_a_bundle_that_cannot_be_read_is_still_evidence(folder):
    (folder.path / "crash_1.crash").write_text('{"format_version": 2}')
    found = verdict(folder.path)
    assert found["status"] == "failed"
    assert "newer" in found["notes"][0]


@pytest.mark.parametrize("event", [worker_error(TP1, OOM), STOP, died(0, -9), START + LOADING])
def test_a_long_log_gives_what_a_short_one_does(tmp_path, event):
    routine = answered(200) + logged(API, f"Received request: '{OOM}'", level="INFO")
    found = []
    for repeats in (1, 5_000):
        lines = START + READY + routine * repeats + event + ENGINE_DEAD * (event == STOP)
        lines += logged(API, "Added request", level="DEBUG") * 3 * repeats
        (tmp_path / "a.log").write_text("\n".join(lines))
        each = verdict(tmp_path / "a.log")
        number = int((each["source"] or ":0").rpartition(":")[2])
        found.append(
            [each[key] for key in ("status", "cause", "rank")] + [number and lines[number - 1]]
        )
    assert found[0] == found[1]
