"""Causes that something else in the log could hide, and errors that only look like a cause."""

import pytest

from tests.unit.crash.test_cures import UNKNOWN, frames
from tests.unit.crash.test_explain import (
    API,
    ENGINE,
    ENGINE_DEAD,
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
)
from tests.unit.crash.test_explain_starts import (
    COMPILED,
    LOADING,
    PORT,
    READY,
    SYMBOL,
    WAIT,
    failed_engine,
    uncaught,
)

UNSUPPORTED = uncaught("ValueError: Model architectures ['A'] are not supported for now.")
INSPECTING = "Error in inspecting model architecture 'A'"
NO_KERNELS = "Failed to import from vllm._C with ImportError('libcudart.so.12: cannot open shared')"
LOCK = [f"{TP1}[aiter] waiting for baton release at /tmp/build/lock_a"]
BUILD = [f"{TP0}[aiter] start build [module_a] under /tmp/build"]
WAKE_UP = logged(ENGINE, "Invocation of wake_up method failed", *trace(OOM, function="wake_up"))
HTTP = logged(ENGINE, "Capturing CUDA graphs", "init engine (profile) took 9 s", level="INFO")


def relayed(message):
    error = f"RuntimeError: Worker failed with error '{message}', please check the stack trace"
    return failed_engine(f"{error} above for the root cause")


CAUSES = {
    "a failed import": (
        [logged(API, INSPECTING, *trace(SYMBOL, function="a")), UNSUPPORTED],
        "built_for_another_torch",
    ),
    "an import that has no bearing": (
        [logged(API, "Error in a probe", *trace(SYMBOL, function="a")), UNSUPPORTED],
        "architecture_unsupported",
    ),
    "kernels that did not load": (
        [
            logged(API, NO_KERNELS, level="WARNING"),
            failed_engine("AttributeError: '_OpNamespace' '_C' object has no attribute 'a'"),
        ],
        "wrong_cuda_build",
    ),
    "kernels that are not needed": (
        [logged(API, NO_KERNELS, level="WARNING"), UNSUPPORTED],
        "architecture_unsupported",
    ),
    "kernels for another torch": (
        [
            logged(API, NO_KERNELS, level="WARNING"),
            uncaught("RuntimeError: Tried to instantiate class '_C.A', but it does not exist!"),
        ],
        "wrong_cuda_build",
    ),
    "a lock": (
        [LOADING, LOCK, logged(TP0, "Another rank", level="INFO"), WAIT * 4],
        "waits_for_lock",
    ),
    "a lock, and then a stop": ([LOADING, LOCK, STOP], "waits_for_lock"),
    "a lock that was got": ([LOADING, LOCK, COMPILED], "ends_in_startup"),
    "a build": ([LOADING, BUILD], "waits_for_build"),
    "a build that ended": ([LOADING, BUILD, [f"{TP0}[aiter] finish build"]], "ends_in_startup"),
    "a download": ([LOADING, ["a.safetensors:  12%|#  | 1G/9G"]], "waits_for_download"),
    "a worker": ([LOADING, WAIT * 3], "waits_for_worker"),
    "Ray's GPUs": ([["2026-01-02 - Waiting for the placement group, 70 s"]], "ray_lacks_gpus"),
    "a model that does not wake": ([READY, WAKE_UP, STOP], "wake_up_failed"),
    "the next start's arguments": (
        [
            SERVING,
            STOP,
            trace("RuntimeError: Failed to infer device type", function="add_cli_args"),
        ],
        "no_gpu",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_is_found(name):
    parts, cause = CAUSES[name]
    assert of_log(START, *parts)["cause"] == cause


def test_an_unknown_error_behind_a_wrapper_is_quoted():
    inner = logged(API, *trace("RuntimeError: Error raised in subprocess:", function="a"))
    inner += logged(API, "a.py:1: UserWarning: the subprocess warns", "  warn(")
    inner += logged(API, *trace(UNKNOWN, function="<module>"))
    assert of_log(START, logged(API, INSPECTING), inner, UNSUPPORTED)["evidence"] == UNKNOWN


def test_a_workers_error_wins_over_what_repeats_it():
    after = relayed("list index out of range"), died(0, 1), ENGINE_DEAD
    assert of_log(START, *after)["evidence"] == "list index out of range"
    found = of_log(START, logged(TP1, *trace(UNKNOWN, function="a")), *after)
    assert (found["evidence"], found["rank"]) == (UNKNOWN, 1)


def test_a_start_that_succeeds_does_not_hide_the_one_before():
    log = START + trace(PORT, function="bind") + START + READY
    found = of_log(log)
    assert (found["cause"], found["recovered"]) == ("port_taken", True)
    assert "earlier start" in run("-", stdin="\n".join(log)).stdout.splitlines()[0]
    assert not of_log(START, READY, START, uncaught(PORT))["recovered"]


def test_the_stage_after_the_engine_is_ready():
    start = logged(API, "vLLM API server version 0.26.0", level="INFO")
    assert of_log(start, HTTP, uncaught(UNKNOWN))["stage"] == "http"
    assert of_log(start, HTTP[:1])["stage"] == "graphs"


def test_an_engines_stop_does_not_excuse_the_error_that_led_to_it():
    stop = logged(ENGINE, "[shutdown] EngineCore: trigger received signal=SIGTERM", level="INFO")
    assert of_log(START, HTTP, stop, uncaught(UNKNOWN))["status"] == "failed"


def test_a_traceback_that_is_cut_at_its_top():
    cut = trace(UNKNOWN, function="a")[1:]
    assert of_log(f"ERROR 01-02 03:04:05 [core.py:1] {text}" for text in cut)["status"] == "failed"
    assert of_log(logged(API, *cut))["status"] == "unknown"
    assert of_log(trace(UNKNOWN, file="entrypoints/serving.py", function="__init__"))["kind"]


def test_a_feature_that_was_only_imported_is_not_blamed():
    found = of_log(START, trace(UNKNOWN, file="vllm/lora/a.py", function="<module>"))
    assert "--enable-lora" not in " ".join(found["advice"])


def custom(level, message, who=ENGINE):
    """A traceback in a format that does not repeat its header on each line."""
    header = f"2026-01-02 03:04:05,678 - vllm.a - {level} - {message}"
    return [who + text for text in (header, *trace(UNKNOWN, function="a"))]


def test_a_custom_format_tells_an_end_from_a_caught_error():
    ended = custom("ERROR", "EngineCore encountered a fatal error.")
    assert of_log(START, READY, ended)["evidence"] == UNKNOWN
    assert of_log(START, custom("WARNING", "A warning")[:1], uncaught(PORT))["status"] == "failed"


def test_a_launchers_log_is_not_taken_for_the_servers():
    line = "2026-01-02 03:04:05,678 - launcher - INFO - Starting vLLM server..."
    assert run("-", stdin=line).exit_code == 2


HARMLESS = {
    "a caught error in a custom format": [custom("ERROR", "Could not parse a tool call")],
    "a warning in a custom format": [custom("WARNING", "An import failed", who="")],
    "at exit": [trace(UNKNOWN, function="_exitfunc")],
    "a stop as it starts to listen": [STOP, [*uncaught()[:2], *frames("a/b.py:serve"), UNKNOWN]],
    "a device's error as it stops": [
        STOP,
        [*uncaught()[:2], *frames("vllm/a.py:shutdown"), "RuntimeError: CUDA error: unloading"],
    ],
    "only the engine logs the stop": [
        logged(ENGINE, "Shutdown initiated (timeout=0)", level="INFO"),
        ENGINE_DEAD,
    ],
    "woken at the second try": [WAKE_UP, SERVING],
    "a lock that was got": [LOCK],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_no_failure(name):
    found = of_log(START, READY, *HARMLESS[name])
    assert (found["kind"], found["cause"]) == (None, None)
