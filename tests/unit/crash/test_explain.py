import gzip
import json

import pytest
from typer.testing import CliRunner

from tests.unit.crash.launches import Folder, state
from vllm_probe.cli import app
from vllm_probe.crash.brief import brief
from vllm_probe.crash.serving import death_bundle, error_bundle, nan_bundle

API, ENGINE, TP0, TP1 = (
    "(APIServer pid=1) ",
    "(EngineCore pid=80) ",
    "(Worker_TP0 pid=90) ",
    "(Worker_TP1 pid=91) ",
)
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
RESET = "RuntimeError: [../gloo/transport/tcp/pair.cc:537] Read error: Connection reset by peer"
DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."


def logged(who, *texts, level="ERROR"):
    return [f"{who}{level} 01-02 03:04:05 [x.py:1] {text}" for text in texts]


def trace(*exception, file="vllm/v1/worker/gpu_worker.py", function="execute_model"):
    frame = f'  File "/venv/{file}", line 1, in {function}'
    return ["Traceback (most recent call last):", frame, "    run(timeout)", *exception]


def worker_error(who, *exception):
    return logged(who, "WorkerProc hit an exception.", *trace(*exception, function="loop"))


def died(rank, code):
    text = f"Worker proc VllmWorker-{rank} died unexpectedly (exit code: {code}), shutting down."
    return logged(ENGINE, text)


START = logged(API, "non-default args: {'model': 'm'}", level="INFO")
STOP = logged(API, "[shutdown] API server: shutdown triggered", level="INFO")
SERVING = logged(
    API,
    *["Engine 000: Avg prompt throughput: 1.0 tokens/s, Avg generation throughput: 8.0 tokens/s"]
    * 2,
    level="INFO",
)
ENGINE_DEAD = logged(API, "AsyncLLM output_handler failed.", *trace(DEAD, function="handler"))
TIMEOUT = logged(
    ENGINE, "EngineCore encountered a fatal error.", *trace("TimeoutError: RPC call timed out.")
)
BAD_REQUEST = logged(
    API,
    "Error in preprocessing prompt inputs",
    *trace("TimeoutError: image", file="vllm/entrypoints/openai/serving.py", function="create"),
)
INIT_FAILED = trace(
    "RuntimeError: Engine core initialization failed. See root cause above.", function="<module>"
)


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)], input=stdin)


def verdict(*paths, stdin=None):
    result = run(*paths, "--json", stdin=stdin)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def of_log(*parts):
    return verdict("-", stdin="\n".join(line for part in parts for line in part))


FAILURES = {
    "killed": ([died(1, -9), worker_error(TP0, RESET), ENGINE_DEAD], "worker_died", 1, 9),
    "peer speaks first": ([worker_error(TP0, RESET), died(1, -9)], "worker_died", 1, 9),
    "cause far above": ([worker_error(TP1, OOM), TIMEOUT, ENGINE_DEAD, STOP], "oom", 1, None),
    "only a timeout": ([BAD_REQUEST, TIMEOUT, died(0, -9), ENGINE_DEAD], "timeout", None, None),
    "exit before its error": ([died(1, 1), worker_error(TP1, "KeyError: 3")], "other", 1, None),
    "mixed line by line": (
        list(zip(worker_error(TP0, RESET), worker_error(TP1, OOM), strict=True)),
        *("oom", 1, None),
    ),
    "segfault": ([["Fatal Python error: Segmentation fault"], died(1, -11)], "worker_died", 1, 11),
    "bus error": ([died(0, -7), ENGINE_DEAD], "shm", 0, 7),
    "second stage": (
        [
            logged(ENGINE, "Initializing a V1 LLM engine: tensor_parallel_size=2", level="INFO"),
            died(3, -9),
        ],
        *("worker_died", 1, 9),
    ),
    "cache too small": (
        [
            logged(ENGINE, "EngineCore failed to start."),
            logged(ENGINE, *trace("ValueError: No available memory for the cache blocks.")),
            INIT_FAILED,
        ],
        *("kv_cache", None, None),
    ),
    "bad flag": ([trace("OSError: no such model", function="<module>")], "other", None, None),
    "chain": (
        [
            [f"[rank1]: {line}" for line in trace(OOM)],
            ["[rank1]: The above exception was the direct cause of the following exception:"],
            [f"[rank1]: {line}" for line in trace("RuntimeError: warm-up", function="<module>")],
        ],
        *("oom", 1, None),
    ),
    "cause on a later line": (
        [worker_error(TP1, "DistBackendError: NCCL error in: a", "Cuda failure 2 'out of memory'")],
        *("oom", 1, None),
    ),
    "cause in a warning": (
        [
            ["a:90:90 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-a"],
            worker_error(TP0, "RuntimeError: NCCL error: unhandled system error"),
        ],
        *("shm", 0, None),
    ),
    "watchdog": (
        [
            [
                "[rank1]:[E102 03:04:05.1 ProcessGroupNCCL.cpp:6] [Rank 1] "
                "Watchdog caught collective operation timeout"
            ],
            died(1, -6),
        ],
        *("nccl", 1, None),
    ),
    "an excerpt": ([logged(TP1, OOM)], "oom", 1, None),
    "only the echo": ([ENGINE_DEAD], "worker_died", None, None),
    "after a survived error": (
        [logged(API, "ValueError: bad schema"), worker_error(TP1, OOM)],
        *("oom", 1, None),
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_failures_in_a_log(name):
    parts, *expected = FAILURES[name]
    found = of_log(START, SERVING, *parts)
    assert [found["kind"], found["rank"], found["signal"]] == expected
    assert found["status"] == "failed"


HEALTHY = {
    "stop": [STOP, died(1, -9), worker_error(TP0, RESET), ENGINE_DEAD],
    "stop after a bad request": [BAD_REQUEST, logged(API, "ValueError: bad"), STOP, ENGINE_DEAD],
    "ctrl-c": [trace("KeyboardInterrupt", function="<module>"), ENGINE_DEAD],
    "request": [
        ["ERROR:    Exception in ASGI application"],
        trace(
            "ValueError: Out of range float values are not JSON compliant",
            file="starlette/a.py",
            function="f",
        ),
    ],
    "warning": [logged(TP0, *trace(OOM), level="WARNING"), ["a:1:1 [0] b.cc:1 NCCL WARN no IB"]],
    "prompt": [logged(API, f"Received request a: prompt: '{OOM}'", level="INFO")],
    "destructor": [
        ["Exception ignored in: <function A.__del__>"],
        trace("TypeError: a", function="__del__"),
    ],
    "adapter refused": [
        worker_error(TP0, "ValueError: LoRA rank 64 is too large"),
        logged(
            ENGINE, "Invocation of add_lora method failed", *trace("Exception: no", function="f")
        ),
    ],
    "went on": [worker_error(TP0, "KeyError: 3"), SERVING],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_is_no_failure(name):
    found = of_log(START, SERVING, *HEALTHY[name])
    assert (found["kind"], found["rank"], found["evidence"]) == (None, None, None)


def test_a_long_wait_is_mentioned_and_is_no_verdict():
    found = of_log(
        logged(
            ENGINE, "No available shared memory broadcast block found in 60 seconds.", level="INFO"
        )
    )
    assert found["kind"] is None
    assert "or a hang" in found["notes"][0]


@pytest.mark.parametrize("separator", ["\r", " "])
def test_order_is_kept_where_newlines_were_lost(separator):
    assert verdict("-", stdin=separator.join(died(1, -9) + STOP))["rank"] == 1
    assert verdict("-", stdin=separator.join(STOP + died(1, -9)))["kind"] is None


def test_a_hang_that_the_probe_saw_finish():
    hang = logged(TP0, "vllm-probe: failure of kind hang in rank 1, pid 91 on a")
    finished = logged(TP0, "The overdue forward finished after all, in 70 s.", level="WARNING")
    assert of_log(hang, STOP)["kind"] == "hang"
    assert of_log(hang, finished, STOP, ENGINE_DEAD)["kind"] is None


def test_restarts_in_one_log():
    found = of_log(START, worker_error(TP1, OOM), START, died(0, -9), START, STOP, ENGINE_DEAD)
    assert (found["kind"], found["rank"]) == ("worker_died", 0)
    assert [other["kind"] for other in found["other_launches"]] == ["oom", None]


def test_one_pod_stopping_does_not_excuse_another():
    found = of_log(
        [f"[pod/a/c] {line}" for line in STOP], [f"[pod/b/c] {line}" for line in died(1, -9)]
    )
    assert found["kind"] == "worker_died"


def test_the_probes_own_summary_in_a_log(folder):
    nan = brief(nan_bundle(folder.origin, state(1), "layers.0.mlp"), None).splitlines()
    found = of_log(logged(TP1, *nan), STOP, ENGINE_DEAD)
    assert (found["status"], found["kind"], found["rank"]) == ("degraded", "nan", 1)
    killed = brief(death_bundle(folder.origin, state(1), -9, ""), None).splitlines()
    found = of_log(worker_error(TP0, RESET), logged(ENGINE, *killed))
    assert (found["kind"], found["rank"], found["signal"]) == ("worker_died", 1, 9)


def test_the_text_sets_consequences_apart_and_stays_text():
    log = [*worker_error(TP1, f"{OOM} [bold]\x07 api_key=plain-word"), *TIMEOUT]
    output = run("-", stdin="\n".join(log)).stdout
    cause, consequences = output.split("Consequences")
    assert cause.startswith("First cause: oom in rank 1")
    assert "[bold]  api_key=<redacted>" in cause
    assert "standard input:5" in cause
    assert "timeout in EngineCore" in consequences
    assert "--gpu-memory-utilization" in cause
    assert run("-", stdin=SERVING[0]).stdout.startswith("No evidence of a failure")


def test_a_directory_gives_its_newest_failed_launch(tmp_path):
    folders = [Folder(tmp_path, f"2026010{day}T030405Z-0123abcd") for day in (1, 2, 3)]
    folders[0].write(death_bundle(folders[0].origin, state(0), -9, ""), 0)
    folders[1].write(error_bundle(folders[1].origin, state(1), MemoryError()), 0)
    folders[2].stop(0)
    found = verdict(tmp_path)
    assert (found["kind"], found["rank"], found["launch"]) == ("oom", 1, str(folders[1].path))
    assert [other["status"] for other in found["other_launches"]] == ["failed", "stopped"]
    assert verdict(folders[2].path)["kind"] is None


def test_the_folders_of_one_engine_are_one_launch(tmp_path):
    head, other = (Folder(tmp_path, f"20260102T03040{n}Z-0123abcd", run="r") for n in (1, 2))
    head.write(death_bundle(head.origin, state(0), -9, ""), 0)
    other.write(error_bundle(other.origin, state(1), RuntimeError(RESET)), 0)
    found = verdict(tmp_path)
    assert (found["kind"], found["rank"], found["other_launches"]) == ("worker_died", 0, [])


def test_a_log_supplies_the_reason_for_an_abort(folder, tmp_path):
    folder.write(death_bundle(folder.origin, state(1), -6, ""), 0)
    log = tmp_path / "server.log"
    log.write_text("\n".join(["Memory access fault by GPU node-2 on address 0x1", *died(1, -6)]))
    found = verdict(folder.path, log)
    assert (found["kind"], found["rank"]) == ("cuda", 1)


def test_a_bundle_alone_under_any_name(folder, tmp_path):
    path = folder.write(error_bundle(folder.origin, state(1), MemoryError("std::bad_alloc")), 0)
    (tmp_path / "a.txt").write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    (tmp_path / "a.gz").write_bytes(gzip.compress(path.read_bytes()))
    for given in (path, tmp_path / "a.txt", tmp_path / "a.gz", "-"):
        found = verdict(given, stdin=path.read_text())
        assert (found["rank"], found["evidence"]) == (1, "MemoryError: std::bad_alloc")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.log", "", "no lines"),
        ("a.crash", '{"format_version": 1, "cre', "Invalid JSON"),
        ("a.crash", '{"format_version": 2}', "upgrade"),
        ("a.log", None, "does not exist"),
    ],
)
def test_bad_input(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    result = run(tmp_path / name)
    assert result.exit_code == 2
    assert message in result.output
