"""What differs between vLLM's releases, and the script that reads one to check the table."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from tests.serving.server import ROOT
from vllm_probe.adapters import doctor, model_calls, regions, table, vendor
from vllm_probe.adapters.visibility import Configuration, typical_modes, visibility
from vllm_probe.crash.causes import CAUSES
from vllm_probe.formats.names import MOE
from vllm_probe.formats.releases import FLAGS, names_in, release_of
from vllm_probe.settings import Settings
from vllm_probe.timing.structure import Target


@pytest.mark.parametrize(
    ("version", "supported"),
    [
        ("0.6.3.post1+corex", True),
        ("0.6.4", False),
        ("0.10.1.1", False),
        ("0.10.2rc1.dev4+gabc", True),
        ("1.0", True),
        ("0.1.dev1+gabc", True),
    ],
)
def test_which_releases_are_supported(version, supported):
    assert table.is_supported(release_of(version)) is supported


def test_the_table_has_every_flag_that_advice_names():
    sentences = [sentence for cause in CAUSES for sentence in cause.advice]
    assert {name for each in sentences for name in names_in(each)} <= set(FLAGS)


@pytest.mark.parametrize(
    ("release", "flag"), [((0, 11, 2), "--enforce-eager"), ((0, 12, 0), "-cc.mode=none")]
)
def test_the_start_up_line_names_a_flag_that_the_release_has(release, flag, monkeypatch):
    monkeypatch.setattr(vendor, "release", lambda: release)
    compiled = Configuration(True, "none", False, {"layer.mlp"}, set(), "a reason")
    (sentence,) = visibility(compiled, Settings()).advice
    assert re.findall(r"(?<= )-\S+", sentence) == [flag]


@pytest.mark.parametrize(("release", "named"), [((0, 11, 0), False), ((0, 11, 1), True)])
def test_doctor_promises_a_sampling_time_only_where_there_is_one(release, named, monkeypatch):
    monkeypatch.setattr(vendor, "release", lambda: release)
    for mode in typical_modes(Settings(), cuda=True, compiles=True).values():
        assert ("step.sample" in mode.visible) is named


def test_doctor_says_what_graph_timing_needs(monkeypatch):
    assert "without a GPU" in doctor._usable(table.GRAPHS, cuda=False).text
    assert "experimental" in doctor._usable(table.GRAPHS, cuda=True).text

    class EventOfTorch26:
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False): ...

    monkeypatch.setattr(torch.cuda, "Event", EventOfTorch26)
    assert "needs torch 2.8" in doctor._usable(table.GRAPHS, cuda=True).text


@pytest.mark.parametrize("given", [16, SimpleNamespace(num_tokens=16)])
def test_a_graph_is_replayed_by_its_size_or_by_its_descriptor(given):
    assert model_calls._from_descriptor((None, given), {}) == ("full", 16)


class FusedMoE(torch.nn.Module):
    pass


@pytest.mark.parametrize(
    ("entry", "method"), [("_forward_entry", "_forward_impl"), ("moe_forward", "forward_impl")]
)
def test_the_experts_are_timed_only_where_an_operator_hides_them_from_dynamo(entry, method):
    experts = FusedMoE()
    experts.runner = type("Runner", (), {entry: torch.ops.aten.add, method: print})()
    block = Target(torch.nn.Sequential(experts), "forward", MOE, 3, compiled=True)
    assert list(regions._experts_targets([block])) == [Target(experts.runner, method, MOE, 3)]
    setattr(experts.runner, entry, print)
    assert list(regions._experts_targets([block])) == []


@pytest.fixture
def tree(tmp_path):
    """A made-up checkout with all that the table names. Importing any of it would fail."""
    release, files = release_of("0.35.0"), defaultdict(lambda: defaultdict(list))
    for entry in table.TABLE:
        module, attribute = entry.places[0]
        if release in entry.releases and module.startswith("vllm."):
            files[module.replace(".", "/") + ".py"][attribute.rpartition(".")[0]].append(entry.name)
    flags = [flag for flag, releases in FLAGS.items() if release in releases]
    texts = dict.fromkeys(("vllm/envs.py", "vllm/engine/arg_utils.py"), f"{[*flags, '-cc']}\n")
    texts["vllm/_version.py"] = "__version__ = version = '0.35.0'\n"
    fields = [f"    {flag[4:]}: int\n" for flag in flags if flag.startswith("-cc.")]
    texts["vllm/config/compilation.py"] = "class CompilationConfig:\n" + "".join(fields)
    for name, owners in files.items():
        for owner, names in owners.items():
            lines = [f"{'    ' * bool(owner)}def {each}(self): ...\n" for each in names]
            texts[name] = texts.get(name, "") + f"class {owner}:\n" * bool(owner) + "".join(lines)
    for name, text in texts.items():
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(f"{text}raise SystemExit\n")
    return tmp_path / "tree"


def check(*arguments):
    """With no package but the standard library."""
    command = [sys.executable, "-S", ROOT / "scripts/check_vllm.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_a_checkout_its_package_and_its_wheel_read_alike(tree, tmp_path):
    wheel = tmp_path / "vllm-0.35.0-cp38-abi3-any.whl"
    shutil.move(shutil.make_archive(tmp_path / "wheel", "zip", tree), wheel)
    status, text = check(tree)
    assert status == 0
    assert re.fullmatch(r"vLLM 0.35.0 has (\d{3}) of the \1 names that it should.\n", text)
    assert check(tree / "vllm") == check(wheel) == (0, text)


def test_a_renamed_method_and_a_dropped_flag_are_named(tree):
    for name, old in (("v1/worker/gpu_worker.py", "execute_model"), ("envs.py", "VLLM_PORT")):
        path = tree / "vllm" / name
        path.write_text(path.read_text().replace(old, "renamed"))
    status, text = check(tree)
    assert status == 1
    assert text.split("\n  ")[1:] == [
        "This vLLM has no Worker.execute_model, so nothing is recorded.",
        "It has no VLLM_PORT, which advice names.\n",
    ]


def test_a_method_may_move_to_a_base_class_in_another_file(tree):
    path = tree / "vllm/v1/worker/gpu_worker.py"
    path.with_name("moved.py").write_text(path.read_text())
    path.write_text("from vllm.v1.worker.moved import Worker as Base\nclass Worker(Base): ...\n")
    assert check(tree)[0] == 0


def test_what_is_no_vllm_or_too_old_is_said_to_be(tree):
    assert check(tree, "--version", "0.9.2") == (
        1,
        f"vLLM 0.9.2 is not supported. The probe needs {table.SUPPORTED}.\n",
    )
    for path in (tree.parent, tree / "absent.whl", __file__):
        status, text = check(path)
        assert (status, "it has no vllm/envs.py" in text) == (2, True)
