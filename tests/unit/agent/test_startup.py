import subprocess
import sys
import time

import pytest

from tests.unit.analysis.workload import command, serve, summary, write_launch
from vllm_probe.agent.startup import add_up
from vllm_probe.crash import environment
from vllm_probe.formats.state import StartupNotes


def started(compile_s=40, **caches):
    """An API server, an engine, and two workers of which one is slower."""
    end_s = 52 + compile_s
    workers = [
        [
            ("imports", 21, 30 + late),
            ("weights", 32, 50),
            ("download", 33, 45 + late),
            ("warm_up", 50, end_s),
            ("compile", 51, 51 + compile_s),
        ]
        for late in (0, 2)
    ]
    spans = [[("imports", 0, 10), ("config", 10, 12)], [("imports", 13, 20), ("other", 20, end_s)]]
    return add_up([StartupNotes(spans=own, **caches) for own in spans + workers], end_s + 3)


def test_each_moment_goes_to_one_phase_though_processes_work_side_by_side():
    startup = started()
    assert startup.phases_s == {
        "imports": 28, "config": 2, "other": 2, "weights": 4, "download": 14, "warm_up": 2,
        "compile": 40, "api_server": 3,
    }  # fmt: skip
    assert startup.total_s == sum(startup.phases_s.values()) == 95


def test_a_worker_that_ray_started_long_before_does_not_lengthen_it():
    front, worker = [("imports", 900, 910), ("config", 910, 912)], [("imports", 0, 920)]
    assert add_up([StartupNotes(spans=own) for own in (front, worker)], 925).total_s == 25


def test_a_processs_start_is_found_to_a_few_ticks():
    code = "from vllm_probe.agent.startup import *; time.sleep(.5); print(process_start_s())"
    before_s = time.monotonic()
    start_s = float(subprocess.check_output([sys.executable, "-c", code]))
    assert before_s - 0.03 < start_s < time.monotonic() - 0.45


@pytest.mark.parametrize(
    ("compile_s", "caches", "named"),
    [
        (40, {"compile_cached": False}, "VLLM_CACHE_ROOT"),
        # Loading compiled code that was cached has no cure.
        (40, {"compile_cached": True}, "bytecode"),
        (1, {}, "bytecode"),
    ],
)
def test_the_longest_phase_that_has_a_cure_is_advised(tmp_path, compile_s, caches, named):
    startup = started(compile_s, **caches).model_dump()
    result = summary(write_launch(tmp_path, serve(30), startup=startup))["startup"]
    assert result["phases_s"] == startup["phases_s"]
    assert named in result["advice"]


def test_compare_sets_the_phases_side_by_side(tmp_path):
    folders = (
        write_launch(tmp_path / str(s), serve(30), startup=started(s).model_dump()) for s in (40, 5)
    )
    rows = [line.split() for line in command("compare", *folders).stdout.splitlines()]
    assert ["compiling", "40.0", "5.0"] in rows
    assert ["in", "all", "95.0", "60.0"] in rows


@pytest.mark.parametrize(
    ("line", "files", "limit"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_cpu_limit_is_read_from_either_kind_of_cgroup(
    tmp_path, monkeypatch, line, files, limit
):
    (tmp_path / "cpu").mkdir()
    for name, text in (files | {"cgroup": line}).items():
        (tmp_path / name).write_text(text)
    for name in ("_PROC", "_CGROUPS"):
        monkeypatch.setattr(environment, name, tmp_path)
    assert environment.cgroup_cpu_limit() == limit
