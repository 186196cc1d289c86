"""What a program written against a release uses must keep working. Additions are allowed.

Each file in fixtures/formats/surface lists one release's facts, as the functions below gave them
when run on that release. Never edit those files.
"""

import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.server import probe_command, probe_json
from vllm_probe.agent.metrics.catalogue import FORWARD_BUCKETS, METRICS, SIZE_BANDS
from vllm_probe.agent.metrics.exposition import Reading, StateCollector
from vllm_probe.cli import app
from vllm_probe.settings import VARIABLES

FIXTURES = Path(__file__).parents[1] / "fixtures"
V1 = FIXTURES / "formats/v1"
TRACES = sorted((V1 / "capture").glob("*.trace.json.gz"))
RELEASES = sorted((FIXTURES / "formats/surface").glob("*.json"))


def functions():
    for module in map(
        importlib.import_module, ("vllm_probe", "vllm_probe.crash", "vllm_probe.nccl")
    ):
        for name in module.__all__ + ["load"] * (module.__name__ == "vllm_probe"):
            where = f"{module.__name__}.{name}"
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            required = [p.name for p in parameters if p.default is p.empty]
            yield f"{where} requires {required}"
            for place, p in enumerate(parameters):
                by_place = p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
                position = f" {place}" if by_place else ""
                default = "" if p.default is p.empty else f" = {p.default!r}"
                yield f"{where}({p.name}{default}): {p.kind.description}{position}"


def variables():
    return (f"{name} = {field.default!r}" for name, field in VARIABLES.items())


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        options = [p for p in command.params if p.param_type_name == "option"]
        required = [max(p.opts, key=len) for p in options if p.required]
        # An argument that has become optional can still be given.
        for count in range(sum(p.required for p in arguments), len(arguments) + 1):
            yield f"{name} requires {count} arguments and {required}"
        for place, argument in enumerate(arguments):
            yield f"{name} argument {place} takes {'many' if argument.nargs < 0 else 'one'}"
        for option in options:
            takes = "nothing" if option.is_flag else "many" if option.multiple else "one"
            for flag in option.opts:
                yield f"{name} {flag} takes {takes}, default {option.default!r}"


def exposition(ranks):
    """A scrape of a node whose ranks each have one row of every metric."""
    samples = [
        {
            "name": name,
            "labels": [label for label in metric.labels if label != "role"],
            "value": [1] * (len(FORWARD_BUCKETS) + 2) if metric.kind == "histogram" else 1,
        }
        for name, metric in METRICS.items()
    ]
    states = [
        {"process": {"role": "worker", "tp_rank": rank}, "metrics": samples}
        for rank in range(ranks)
    ]
    readings = [Reading(json.dumps(state).encode(), True, 0.0) for state in states]
    return StateCollector(lambda: readings, pytest.fail).text().decode()


def metrics():
    for ranks in (1, 8):
        for family in text_string_to_metric_families(exposition(ranks)):
            for name, labels, *_ in family.samples:
                if labels["tp_rank"] == str(ranks - 1):
                    edge = f" le={labels['le']}" if "le" in labels else ""
                    yield f"TP={ranks}: {family.type} {name}{{{','.join(sorted(labels))}}}{edge}"
    yield f"size bands {SIZE_BANDS}"


def key_paths(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{path}[]")


def json_keys():
    for command, *arguments in (
        *(("summary", V1 / name) for name in ("analysis", "segfault", "stopped")),
        *(("explain", V1 / name) for name in ("segfault", "hung")),
        ("stalls", V1 / "stopped"),
        ("compare", V1 / "analysis", V1 / "analysis"),
        ("compare", V1 / "running", V1 / "stopped"),
        ("nccl-check", "--from", FIXTURES / "nccl-tests/a100-8.txt", "--link", "nvlink"),
        ("doctor",),
        *(("summary", V1 / name) for name in ("preempted", "rollups", "out_of_memory")),
        ("summary", *TRACES),
        ("compare", *TRACES),
        ("compare", V1 / "preempted", V1 / "preempted"),
        ("compare", V1 / "rollups", V1 / "rollups"),
        ("explain", V1 / "out_of_memory"),
        ("fleet", V1 / "preempted", V1 / "rollups", V1 / "out_of_memory"),
        ("why", V1 / "preempted", "--request", "cmpl-2620cdd621b7"),
        ("why", V1 / "out_of_memory", "--at", "02:51:48"),
    ):
        yield from key_paths(probe_json(command, *arguments), command)


_RETURN_VALUES = """
import json, os
os.environ["BI100_PROFILE"] = "1"
import vllm_probe, vllm_probe.crash
with vllm_probe.bi100_timer("model.forward"):
    vllm_probe.bi100_profile_count("hit", block=16)
record = vllm_probe.bi100_profile_flush(tp_rank=0, phase="decode")
bundle = vllm_probe.crash.build_crash_bundle(error=ValueError())
bundle = dict.fromkeys(bundle) | {"error": bundle["error"]}
with open("returned.json", "w") as file:
    json.dump({"record": record, "bundle": bundle}, file)
"""


def returned_keys():
    subprocess.run([sys.executable, "-c", _RETURN_VALUES], check=True)
    for name, value in json.loads(Path("returned.json").read_text()).items():
        yield from key_paths(value, name)


def parquet_columns():
    done = probe_command("export", V1 / "stopped", "-o", "forwards.parquet")
    assert done.returncode == 0, done.stderr
    for file in sorted(Path().glob("forwards*.parquet")):
        for name, kind, *_ in duckdb.sql(f"DESCRIBE FROM '{file}'").fetchall():
            yield f"{file}: {name} {kind}"


PARTS = (functions, variables, commands, metrics, json_keys, returned_keys, parquet_columns)


def test_the_version_is_the_newest_in_the_changelog():
    newest = re.search(r"^## (.*)", (FIXTURES.parents[1] / "CHANGELOG.md").read_text(), re.M)[1]
    assert probe_command("--version").stdout == f"vllm-probe {newest}\n"


@pytest.mark.parametrize("part", PARTS)
def test_nothing_that_a_release_had_is_lost_or_changed(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = {fact for path in RELEASES for fact in json.loads(path.read_text())[part.__name__]}
    assert released
    assert sorted(released - set(part())) == []
