import os
import shutil

import pytest

from tests.unit.crash.launches import EPOCH, Folder, forward, state
from vllm_probe.crash.death import diagnose
from vllm_probe.crash.serving import (
    RankStacks,
    death_bundle,
    error_bundle,
    hang_bundle,
    nan_bundle,
    note_finished,
)
from vllm_probe.crash.verdict import launch_verdict, previous_failure
from vllm_probe.formats import layout
from vllm_probe.formats.heartbeat import HeartbeatWriter

RESET = "[../gloo/transport/tcp/pair.cc:537] Read error: Connection reset by peer"
OOM = "CUDA out of memory"
STILL_RUNNING = "Some of its processes are still running."


def error(folder, who, message, at):
    return folder.write(error_bundle(folder.origin, who, RuntimeError(message)), at)


def death(folder, who, code, at):
    return folder.write(death_bundle(folder.origin, who, code, ""), at)


def hang(folder, at):
    ranks = [RankStacks(state(0, in_flight=forward()), None, True)]
    return folder.write(hang_bundle(folder.origin, ranks, seconds=60, ended_by_stop=False), at)


def server(at=0):
    return [state(role="api_server", at=at), state(0, at=at), state(1, at=at)]


def judged(*folders):
    verdict = launch_verdict([folder.path for folder in folders])
    return verdict.status, verdict.kind, verdict.rank


def copy_of(folder, directory):
    """As `cp -r` makes it: every file gets the present time."""
    return shutil.copytree(folder.path, directory / "copy", copy_function=shutil.copy)


@pytest.fixture
def monitor(folder):
    writer = HeartbeatWriter()
    writer.beat(folder.path, "run", "node-a")
    yield writer
    writer.close()


def test_a_lost_peer_is_a_consequence_even_when_written_first(folder):
    error(folder, state(0), RESET, at=0)
    error(folder, state(role="engine"), "cancelled", at=0.1)
    death(folder, state(1), -9, at=0.5)
    verdict = launch_verdict([folder.path])
    assert [finding.kind for finding in verdict.consequences] == ["nccl", "other"]
    assert verdict.describe().startswith("worker_died in rank 1, pid 91 on node-a: Rank 1 was")
    assert "oom-kill" in verdict.advice[0]


def test_a_hang_and_a_timeout_follow_from_an_error(folder):
    error(folder, state(1), OOM, at=0)
    hang(folder, at=60)
    error(folder, state(role="engine"), "RPC call timed out", at=300)
    assert judged(folder) == ("failed", "oom", 1)


def test_a_hang_comes_before_the_kill_that_ends_it(folder):
    hang(folder, at=60)
    death(folder, state(1), -9, at=90)
    assert judged(folder) == ("failed", "hang", 0)


def test_a_process_that_raised_and_then_died_did_not_die_first(folder):
    error(folder, state(1), "NCCL error: internal error", at=0)
    death(folder, state(1), -6, at=1)
    assert judged(folder) == ("failed", "nccl", 1)


def test_the_worker_is_preferred_to_the_engine_that_repeats_it(folder):
    error(folder, state(role="engine"), f"Worker failed with error '{OOM}'", at=0)
    error(folder, state(0), OOM, at=1)
    assert judged(folder) == ("failed", "oom", 0)


def test_nodes_are_judged_together(tmp_path):
    head, other = Folder(tmp_path / "a"), Folder(tmp_path / "b")
    error(head, state(0), RESET, at=0)
    error(other, state(1, host="node-b"), OOM, at=2)
    assert judged(head) == ("failed", "nccl", 0)
    assert judged(head, other) == ("failed", "oom", 1)


def test_a_hang_that_finished_is_only_mentioned(folder):
    note_finished(hang(folder, at=60), 75)
    folder.stop(at=100)
    assert judged(folder) == ("stopped", None, None)
    assert "finished after 75 s" in launch_verdict([folder.path]).notes[0]


def test_a_nan_is_the_verdict_until_something_is_fatal(folder):
    folder.write(nan_bundle(folder.origin, state(0), "layers.1.mlp"), at=0)
    folder.save(*server(at=50))
    folder.stop(at=50)
    assert judged(folder) == ("degraded", "nan", 0)
    assert "layers.1.mlp" in launch_verdict([folder.path]).evidence
    error(folder, state(1), OOM, at=40)
    assert judged(folder) == ("failed", "oom", 1)


def test_what_an_orderly_stop_breaks_is_no_failure(folder):
    folder.save(*server(), state(0, in_flight=forward(began=-1)))
    folder.stop(at=0.5)
    error(folder, state(0), RESET, at=1)
    folder.fatal(state(1), "Segmentation fault")
    assert judged(folder) == ("stopped", None, None)


def test_a_stop_in_an_old_forward_is_a_hang_in_a_folder_of_the_first_release(folder):
    folder.save(*server(), state(1, in_flight=forward(began=-11)))
    folder.stop(at=0)
    assert judged(folder) == ("failed", "hang", 1)


def test_a_stop_during_a_long_warm_up_is_no_hang(folder):
    folder.save(*server(), state(1, in_flight=forward(began=-99, phase="startup")))
    folder.stop(at=0)
    assert judged(folder) == ("stopped", None, None)


def test_a_fatal_stack_without_a_bundle(folder):
    folder.save(*server(), state(0, at=4))
    folder.fatal(state(1), "Bus error")
    error(folder, state(0), RESET, at=0.5)
    assert judged(folder) == ("failed", "shm", 1)


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        (server(), ("failed", "worker_died", None)),
        ([*server(at=600), state(1)], ("failed", "worker_died", None)),
        ([state(role="script"), state(0, in_flight=forward())], ("unknown", None, None)),
        ([state(0)], ("unknown", None, None)),
        ([state(0, in_flight=forward())], ("failed", "worker_died", None)),
        ([], ("unknown", None, None)),
    ],
)
def test_a_launch_whose_processes_have_gone(folder, states, expected):
    folder.save(*states)
    folder.end()
    assert judged(folder) == expected


def test_a_stop_does_not_cover_a_later_process(folder, monitor):
    folder.save(state(role="api_server", started=20, at=30))
    folder.stop(at=10)
    assert judged(folder) == ("running", None, None)


def test_a_stop_after_the_clock_was_set_back(folder):
    folder.save(*server(at=-3_600))
    folder.stop(at=-3_600)
    folder.end(at=-3_600)
    assert judged(folder) == ("stopped", None, None)


@pytest.mark.parametrize("states", [server(), [*server(at=-600), state(1)]])
def test_old_states_are_no_evidence_of_a_kill(folder, states):
    folder.save(*states)
    verdict = launch_verdict([folder.path])
    assert (verdict.status, verdict.kind) == ("running", None)
    assert verdict.describe() == "was running when last written, at 2023-11-14 22:13:20 UTC"


def test_a_server_that_cannot_write_is_running(folder, monitor):
    folder.save(*server())
    folder.end()  # The heartbeat is now years old, and `monitor` still holds the lock.
    verdict = launch_verdict([folder.path])
    assert (verdict.status, verdict.notes) == ("running", [STILL_RUNNING])


def test_a_copy_of_a_running_server_is_running_even_after_the_server_has_gone(
    folder, monitor, tmp_path
):
    folder.save(*server())
    copy = copy_of(folder, tmp_path)
    assert launch_verdict([copy]).status == "running"
    monitor.close()
    folder.end()
    assert judged(folder) == ("failed", "worker_died", None)
    assert (launch_verdict([copy]).status, launch_verdict([copy]).notes) == ("running", [])


def test_one_node_is_killed_and_another_runs(folder, monitor, tmp_path):
    other = Folder(tmp_path / "b")
    folder.save(*server())
    other.end(at=60)
    verdict = launch_verdict([folder.path, other.path])
    assert verdict.evidence.startswith("One of its nodes was killed")
    assert verdict.evidence.endswith("2023-11-14 22:14:20 UTC.")


def test_an_empty_stop_mark_is_a_stop(folder):
    folder.save(*server())
    folder.end()
    (folder.path / layout.STOPPING).touch()
    assert judged(folder) == ("stopped", None, None)


def test_a_drain_is_a_hang_only_if_its_forward_never_finishes(folder, monitor, tmp_path):
    folder.save(*server(), state(1, in_flight=forward(seconds=12)))
    folder.stop(at=0)
    assert judged(folder) == ("stopped", None, None)
    assert "unfinished for 12 s" in launch_verdict([folder.path]).notes[-1]
    assert launch_verdict([copy_of(folder, tmp_path)]).kind is None
    monitor.close()
    assert judged(folder) == ("failed", "hang", 1)
    folder.save(state(1, at=4))
    assert launch_verdict([folder.path]).describe() == "stopped normally"


def test_a_clock_step_does_not_age_a_forward(folder):
    folder.save(*server(), state(1, in_flight=forward(began=-3_600, seconds=0.2)))
    folder.stop(at=0)
    folder.end()
    assert judged(folder) == ("stopped", None, None)


def test_an_idle_ranks_old_state_does_not_date_its_fatal_signal(folder, tmp_path):
    folder.save(*server(at=-600))
    folder.end()
    error(folder, state(0), OOM, at=5)
    folder.fatal(state(1), "Aborted")
    os.utime(layout.fatal_stack_file(folder.path, "node-a", 91), (EPOCH + 6, EPOCH + 6))
    assert judged(folder) == ("failed", "oom", 0)
    assert launch_verdict([copy_of(folder, tmp_path)]).kind == "oom"


def launches(directory, count):
    return [Folder(directory, f"2026010{n + 1}T030405Z-0123abcd") for n in range(count)]


def test_the_next_launch_reports_a_kill_and_saves_it_for_copies(tmp_path):
    killed, new = launches(tmp_path, 2)
    killed.save(*server())
    killed.end()
    said = previous_failure(new.path)
    assert said.startswith("The previous launch failed: worker_died: The whole launch was killed")
    assert said.endswith(f"vllm-probe explain {killed.path}")
    assert (killed.path / layout.HEARTBEAT).stat().st_mtime == EPOCH
    assert launch_verdict([copy_of(killed, tmp_path)]).kind == "worker_died"


def test_the_previous_launch_is_the_last_one_that_is_not_running(tmp_path):
    failed, other, new = launches(tmp_path, 3)
    error(failed, state(1), OOM, at=0)
    assert previous_failure(failed.path) is None
    other.save(*server())
    assert "failed: oom in rank 1" in previous_failure(new.path)
    for path in other.path.iterdir():
        os.utime(path, (EPOCH, EPOCH))
    assert "no orderly stop. It was running when last written" in previous_failure(new.path)
    other.stop(at=0)
    assert previous_failure(new.path) is None


def test_a_damaged_file_costs_only_itself(folder):
    (folder.path / "crash_a.crash").write_text('{"format_version": 1, "err')
    (folder.path / "crash_b.crash").write_text('{"format_version": 2}')
    error(folder, state(1), OOM, at=0)
    verdict = launch_verdict([folder.path])
    assert verdict.kind == "oom"
    assert "crash_a.crash" in verdict.notes[0]
    assert "upgrade" in verdict.notes[1]


def test_a_death_with_no_state_file_is_told_once_and_with_its_rank(folder):
    victim = state(1)
    stack = layout.fatal_stack_file(folder.path, victim.process.host, victim.process.pid)
    stack.write_text("Fatal Python error: Segmentation fault\n")
    death(folder, victim, -11, at=0)
    verdict = launch_verdict([folder.path])
    assert (verdict.rank, verdict.consequences) == (1, [])


def test_a_nan_is_blamed_on_the_rank_where_it_comes_earliest_in_the_forward(folder):
    for rank, position in ((0, 30), (1, 25)):
        who = state(rank, in_flight=forward())
        folder.write(nan_bundle(folder.origin, who, "a.module", position), at=rank)
    assert judged(folder) == ("degraded", "nan", 1)


@pytest.mark.parametrize(
    ("heading", "place"),
    [
        ("Current thread 0x1", " at a.py:3 in wait"),
        ("Stack", " at a.py:3 in wait"),
        ("Thread 0x1", ""),
    ],
)
def test_a_native_threads_crash_is_not_put_down_to_a_bystander(heading, place):
    stack = f'{heading} (most recent call first):\n  File "a.py", line 3 in wait\n'
    death = diagnose(-11, f"Fatal Python error: Segmentation fault\n\n{stack}")
    assert death.account.endswith(f"Segmentation fault{place}")
