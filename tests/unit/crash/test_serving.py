import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.unit.crash.launches import Folder, forward, stack, state, strict_json
from vllm_probe.analysis.explain import explain
from vllm_probe.crash import serving, write_crash_bundle
from vllm_probe.crash.brief import brief
from vllm_probe.crash.serving import death_bundle, error_bundle, hang_bundle
from vllm_probe.crash.stacks import RankStacks
from vllm_probe.formats import layout
from vllm_probe.formats.bundle import Bundle

STEP = ("vllm/v1/worker/gpu_worker.py", "execute_model")
IDLE_THREAD = stack(("threading.py", "wait"), ("vllm/distributed/x.py", "monitor"))
MLP = stack(("vllm/models/llama.py", "forward"), STEP)
NORM = stack(("vllm/layers/layernorm.py", "forward"), STEP)
GLOO = stack(("torch/distributed/distributed_c10d.py", "all_reduce"), STEP)
SHM = stack(("torch/_ops.py", "__call__"), ("vllm/distributed/cpu.py", "all_reduce"), STEP)
SYNC = stack(("torch/cuda/streams.py", "synchronize"), STEP)


def test_an_error_bundle(tmp_path):
    folder = Folder(tmp_path, api_key=["plain-word"])
    origin = replace(folder.origin, checks=[{"status": "OK"}])
    failing = state(1, in_flight=forward(scheduled_tokens=[1] * 20), forwards=[{"tp_rank": 1}])
    error = RuntimeError("CUDA out of memory with plain-word")
    built = error_bundle(origin, failing, error, snapshot=Path("/a/r1.snapshot.pickle"))
    bundle = Bundle.model_validate(strict_json(write_crash_bundle(built, folder.path)))
    assert (bundle.error.kind, bundle.process.tp_rank) == ("oom", 1)
    assert bundle.error.message == "CUDA out of memory <redacted>"
    assert bundle.in_flight == failing.in_flight
    assert bundle.metrics_tail == failing.forwards
    assert bundle.memory_snapshot == "r1.snapshot.pickle"
    assert bundle.all_reduce_checks == [{"status": "OK"}]


@pytest.mark.parametrize("key", ["worker", "error", "vllm", "message", "traceback", "decode"])
def test_a_key_that_is_an_ordinary_word_leaves_the_bundle_readable(folder, monkeypatch, key):
    monkeypatch.setenv("VLLM_API_KEY", key)
    built = death_bundle(folder.origin, state(1, in_flight=forward()), -9, "")
    bundle = Bundle.model_validate(strict_json(write_crash_bundle(built, folder.path)))
    assert (bundle.error.kind, bundle.process.role, bundle.event) == (
        "worker_died",
        "worker",
        "death",
    )
    assert bundle.environment["env"]["VLLM_API_KEY"] == "<redacted>"


@pytest.mark.parametrize(
    ("exit_code", "kills_now", "fatal", "kind", "signal"),
    [
        (-9, 2, None, "worker_died", 9),
        (-9, 3, None, "oom", 9),
        (None, 3, None, "oom", None),
        (-9, None, None, "worker_died", 9),
        (-11, 3, "Segmentation fault", "worker_died", 11),
        (-7, 2, None, "shm", 7),
        (None, 2, "Bus error", "shm", 7),
        (1, 3, None, "worker_died", None),
    ],
)
def test_deaths(folder, monkeypatch, exit_code, kills_now, fatal, kind, signal):
    monkeypatch.setattr(serving, "cgroup_oom_kills", lambda: kills_now)
    victim = state(1, oom_kills_at_start=2)
    stacks = folder.fatal(victim, fatal) if fatal else ""
    bundle = Bundle.model_validate(death_bundle(folder.origin, victim, exit_code, stacks))
    assert (bundle.error.kind, bundle.exit_signal, bundle.process.tp_rank) == (kind, signal, 1)
    assert ("m/llama.py:12 in mlp" in bundle.error.message) == bool(fatal)


def test_a_real_segfault(folder):
    victim = state(0)
    program = """
import ctypes, faulthandler, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable(open(sys.argv[1], "w"))
ctypes.string_at(0)
"""
    path = layout.fatal_stack_file(folder.path, victim.process.host, victim.process.pid)
    subprocess.run([sys.executable, "-c", program, path], check=False)
    bundle = death_bundle(folder.origin, victim, None, path.read_text())
    assert bundle["exit_signal"] == 11
    assert bundle["error"]["message"].endswith("in string_at")


def rank(number, stacks, gil=False, **fields):
    return RankStacks(state(number, **{"in_flight": forward()} | fields), stacks, gil)


ON_DEVICE = forward(waiting_on="device")
DONE = [{"metadata": {"step": 7}}]


@pytest.mark.parametrize(
    ("ranks", "blamed"),
    [
        ([rank(0, GLOO), rank(1, MLP)], 1),
        ([rank(0, IDLE_THREAD + MLP, gil=True), rank(1, IDLE_THREAD + SHM, gil=True)], 0),
        ([rank(0, SYNC), rank(1, MLP)], 1),
        ([rank(0, GLOO), rank(1, None, gil=True)], 1),
        ([rank(0, GLOO), rank(1, IDLE_THREAD, in_flight=None)], 1),
        ([rank(0, None, in_flight=ON_DEVICE), rank(1, None, in_flight=None)], 1),
        ([rank(0, None, in_flight=ON_DEVICE), rank(1, None, in_flight=None, forwards=DONE)], 0),
        ([rank(0, NORM), rank(1, MLP), rank(2, NORM)], 1),
        ([rank(0, NORM), rank(1, MLP, gil=True)], 1),
        ([rank(0, NORM), rank(1, MLP)], None),
        ([rank(0, GLOO), rank(1, SHM, gil=True)], None),
        ([rank(0, SYNC), rank(1, SYNC)], None),
        ([rank(0, None), rank(1, None)], None),
        ([rank(0, GLOO), rank(1, GLOO), rank(0, None, in_flight=None, pp_rank=1)], None),
        # Its peer is on another node.
        ([rank(0, SYNC)], None),
    ],
)
def test_whom_a_hang_blames(folder, ranks, blamed):
    built = hang_bundle(folder.origin, ranks, seconds=61, ended_by_stop=False)
    bundle = Bundle.model_validate(built)
    assert (bundle.error.kind, bundle.process.tp_rank) == ("hang", blamed)
    assert [each.lines for each in bundle.stacks] == [(r.stacks or "").splitlines() for r in ranks]


def test_a_hang_in_the_all_reduce_check_names_it(folder):
    ranks = [rank(n, GLOO, in_flight=forward(phase="all_reduce_check")) for n in (0, 1)]
    bundle = hang_bundle(folder.origin, ranks, seconds=61, ended_by_stop=False)
    assert "all-reduce check" in bundle["error"]["message"]


def test_every_rank_keeps_its_stack_in_a_large_hang(folder):
    ranks = [rank(n, MLP + IDLE_THREAD * 2_000) for n in range(16)]
    path = folder.write(hang_bundle(folder.origin, ranks, seconds=61, ended_by_stop=True), 0)
    serving.note_finished(path, 75.0)
    bundle = Bundle.model_validate(strict_json(path))
    assert path.stat().st_size <= 1_000_000
    assert ["llama.py" in each.lines[1] for each in bundle.stacks] == [True] * 16
    assert (bundle.hang.ended_by_stop, bundle.hang.finished_after_seconds) == (True, 75.0)


def test_stacks_that_could_not_be_read_show_why_and_what_proc_knows(folder):
    thread = {
        "id": 91,
        "name": "VLLM::Worker",
        "state": "D",
        "wchan": "nv_lock",
        "cpu_seconds": 7.5,
    }
    unread = replace(rank(1, None, gil=True), problem="ptrace is forbidden.", threads=[thread])
    built = hang_bundle(folder.origin, [rank(0, GLOO), unread], seconds=61, ended_by_stop=False)
    path = folder.write(built, 0)
    saved = strict_json(path)["stacks"]
    assert [(s["problem"], s["threads"]) for s in saved] == [(None, []), (unread.problem, [thread])]
    assert brief(built, path).splitlines()[3:5] == [
        "  stacks:   ptrace is forbidden.",
        "  threads:  91 VLLM::Worker (state D in nv_lock, 7.5 s of CPU)",
    ]
    assert explain([str(path)]).verdict.notes == [
        "ptrace is forbidden.",
        "Threads of rank 1: 91 VLLM::Worker (state D in nv_lock, 7.5 s of CPU)",
    ]


def test_every_rank_keeps_its_threads_in_a_large_hang(folder):
    threads = [{"id": n, "name": "pt_gloo", "state": "S", "cpu_seconds": 1.0} for n in range(32)]
    ranks = [replace(rank(n, None), problem="No ptrace.", threads=threads) for n in range(16)]
    path = folder.write(hang_bundle(folder.origin, ranks, seconds=61, ended_by_stop=False), 0)
    assert [each["threads"] for each in strict_json(path)["stacks"]] == [threads] * 16


def test_a_device_error_in_a_batch_that_could_not_be_read(folder):
    counts = dict.fromkeys(("requests", "prefill_tokens", "decode_tokens", "context_len"))
    failing = state(1, in_flight=forward(phase="unknown", waiting_on="device", **counts))
    error = RuntimeError("CUDA error: uncorrectable ECC error encountered")
    text = brief(error_bundle(folder.origin, failing, error), None)
    assert text.startswith("failure of kind hardware in rank 1")
    assert "  batch:    step 7, unknown, unfinished on the device\n" in text


def test_the_builders_touch_neither_the_folder_nor_the_allocator(tmp_path):
    program = """
import sys
from pathlib import Path
from unittest.mock import MagicMock
from tests.unit.crash.launches import state
from vllm_probe.crash.brief import brief
from vllm_probe.crash.serving import *

origin, touched = Origin("run", Path(sys.argv[1]), {}), []
sys.addaudithook(lambda event, args: event in ("open", "os.scandir", "os.listdir")
                 and sys.argv[1] in str(args[0]) and touched.append(args))
torch = sys.modules["torch"] = MagicMock()
own = {"torch_index": 0, "allocated_bytes": 5}
bundles = [
    error_bundle(origin, state(0), MemoryError(), own_device=own),
    nan_bundle(origin, state(0), "mlp", own_device=own),
    death_bundle(origin, state(0), -9, ""),
    hang_bundle(origin, [RankStacks(state(0), None, True)], seconds=61, ended_by_stop=False),
    error_bundle(origin, None, MemoryError()),
]
for bundle in bundles:
    brief(bundle, origin.folder / "b")
held = [next((d["allocated_bytes"] for d in b["gpu_state"]["devices"] if d.get("own")), None)
        for b in bundles]
print(touched, [name for name, *_ in torch.cuda.mock_calls if name.startswith("memory")], held)
"""
    command = [sys.executable, "-c", program, tmp_path]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3])
    assert printed == "[] [] [5, 5, None, None, None]\n"


def test_the_builders_survive_nonsense(folder):
    assert error_bundle(None, None, MemoryError())["error"]["kind"] == "oom"
    assert death_bundle(folder.origin, None, -9, "")["error"]["kind"] == "worker_died"
    assert hang_bundle(folder.origin, [], seconds=1, ended_by_stop=False)["error"]["kind"] == "hang"
    serving.note_finished(folder.path / "gone.crash", 1)
    assert not (folder.path / "gone.crash").exists()


def test_the_brief_names_the_cause_under_its_wrapper(folder):
    error = RuntimeError("The step failed")
    error.__cause__ = RuntimeError("details\nCUDA out of memory")
    text = brief(error_bundle(folder.origin, state(1, in_flight=forward()), error), Path("/d/b"))
    assert text.splitlines()[:2] == [
        "failure of kind oom in rank 1, pid 91 on node-a",
        "  error:    CUDA out of memory",
    ]
    assert "step 7, decode, 2 requests" in text
    assert "vllm-probe explain /d" in text


def test_the_brief_is_bounded_and_stays_text(tmp_path):
    long = "\x1b[2J\u2028\r" + "\U0001f600" * 5_000 + "\n" * 50
    folder = Folder(tmp_path, model=long)
    failing = state(1, host=long, in_flight=forward(phase=long))
    text = brief(
        error_bundle(folder.origin, failing, ValueError(long), Path(long)), Path(long, "b")
    )
    assert len(text.splitlines()) <= 15
    assert len(text.encode()) < 4_096
    assert "\x1b" not in text
    assert brief({}, None).endswith("could not be written")
