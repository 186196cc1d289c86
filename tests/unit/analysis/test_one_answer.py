"""Raw rows, rollups, `top` and the alerts give one first finding, and advise one flag."""

import json
import random
import shutil
from collections import Counter
from functools import partial

import pytest

from tests.one_answer import Answer, assert_alerts_agree
from tests.unit.analysis import engine_model as planted
from tests.unit.analysis.engine_model import simulate
from tests.unit.analysis.live import replay
from tests.unit.analysis.workload import command, summary
from vllm_probe.analysis.read.database import open_database
from vllm_probe.analysis.read.history import History
from vllm_probe.analysis.read.paths import resolve
from vllm_probe.analysis.read.raw_reader import raw_reader
from vllm_probe.analysis.read.reader import findings_of, flags_of
from vllm_probe.analysis.read.recording import load
from vllm_probe.analysis.read.rollup_reader import RollupReader
from vllm_probe.analysis.read.selection import Selection
from vllm_probe.analysis.top import Server, Snapshot
from vllm_probe.causes import CAUSES
from vllm_probe.cli.top import read_folder
from vllm_probe.formats import layout

WORKLOADS = 100
# So many more have a feature that is used badly, every other one beside another cause.
WITH_FEATURES = 2 * len(planted.FEATURES)


def workload(seed):
    """One or two causes, each of a size that may or may not matter."""
    rng = random.Random(seed)
    knobs = {"seed": seed, "requests": 80, "per_second": rng.choice((6, 12, 25))}
    knobs["overlap"] = rng.choice((0, 0, 0.9))
    plants = [
        {"long_every": rng.choice((5, 15, 50)), "long_tokens": rng.choice((600, 2000, 6000))},
        {"kv_tokens": rng.choice((256, 400, 700))},
        {"max_num_seqs": rng.choice((4, 6, 10))},
        {"cpu_wait_share": rng.choice((0.1, 0.2, 0.4)), "throttled": rng.random() < 0.5},
        {"pause": (rng.choice(("gap", "forward", "suspended")), 2.0, rng.choice((0.5, 1.5, 4)))},
        {"tokenising": (rng.choice((10, 30)), rng.choice((0.2, 1.5)))},
        {"held_loop": (2.0, rng.choice((0.3, 3.0)))},
        {"prompt_tokens": (1000, 1400), "max_num_batched_tokens": rng.choice((512, 4096))},
        {"slowdown": (4.0, rng.choice((1.0, 5.0)), 2.6), "per_second": 8},
    ]
    chosen = rng.sample(plants, rng.choice((1, 1, 2)))
    if seed >= WORKLOADS:
        chosen = [*chosen[: seed % 2], list(planted.FEATURES.values())[(seed - WORKLOADS) // 2]]
    for plant in chosen:
        knobs |= plant
    longest = max(knobs.get("long_tokens", 0), knobs.get("prompt_tokens", (0, 0))[1])
    return knobs | {"kv_tokens": knobs.get("kv_tokens", 200_000) + longest}


def pruned_copy(folder, directory):
    copy = shutil.copytree(folder, directory / folder.name)
    for series in layout.SERIES:
        for path in layout.series_files(copy, series):
            path.unlink()
    return copy


def answers(served, database, number):
    """By source; and the metrics, for the alerts."""
    folder = served.folder

    def of_rollups(path):
        part = History([str(path)]).select(Selection())
        return findings_of(RollupReader(part.rollups, flags_of(part.inputs)))

    found = {"rollups of raw rows": of_rollups(folder)}
    text = replay(served)
    found["raw"] = findings_of(raw_reader(load(database, resolve([folder]), schema=f"r{number}")))
    found["saved rollups"] = of_rollups(pruned_copy(folder, folder.parent / "pruned"))
    found["top on a folder"] = Server("a", partial(read_folder, folder)).engines()[0].findings
    found["top on a URL"] = Server("a", lambda: Snapshot(text, 0)).engines()[0].findings
    return {source: Answer.of(findings) for source, findings in found.items()}, text


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    found = []
    for seed in range(WORKLOADS + WITH_FEATURES):
        with open_database() as database:
            served = simulate(folder := tmp_path_factory.mktemp("swept"), **workload(seed))
            found.append(answers(served, database, seed))
        shutil.rmtree(folder)
    return found


def test_the_sweep_has_every_cause_first_and_some_healthy_runs(swept):
    first = Counter(by_source["raw"].kind for by_source, _ in swept)
    assert set(first) == {None, *(kind for kind, cause in CAUSES.items() if not cause.test)}


@pytest.mark.parametrize(
    "source", ["rollups of raw rows", "saved rollups", "top on a folder", "top on a URL"]
)
def test_each_source_gives_the_raw_rows_answer(source, swept):
    differing = {
        seed: (by_source["raw"], by_source[source])
        for seed, (by_source, _) in enumerate(swept)
        if by_source[source] != by_source["raw"]
    }
    assert not differing


def test_the_alerts_give_the_raw_rows_answer(swept, tmp_path):
    assert_alerts_agree([(by_source["raw"], b"", text) for by_source, text in swept], tmp_path)


PLANTED = {
    "prefill_interference": planted.LONG_PROMPTS,
    "preemption": planted.FEW_BLOCKS,
    "queueing": planted.FEW_SEQS,
    "host_contention": planted.BUSY_HOST | {"throttled": "only in cpu.stat"},
    "gap": planted.STOPPED_WORKER,
    "slow_forward": {"pause": ("forward", 2.0, 3.0)},
    "api_server": planted.HUGE_PROMPTS,
    "unexplained": {"requests": 150, "slowdown": (6.0, 5.0, 2.6)},
    **planted.FEATURES,
}


@pytest.mark.parametrize("kind", PLANTED)
def test_every_command_puts_the_planted_cause_first(kind, tmp_path):
    served = simulate(tmp_path / "raw", **PLANTED[kind])
    replay(served)
    headline, pruned = CAUSES[kind].headline, pruned_copy(served.folder, tmp_path)
    first, *others = (summary(folder)["findings"][0] for folder in (served.folder, pruned))
    assert (first["kind"], directions(first)) == (kind, directions(others[0]))
    assert first["cost_s"] == pytest.approx(others[0]["cost_s"], rel=0.01)
    assert command("top", served.folder).stdout.startswith(headline)
    assert headline in command("fleet", served.folder).stdout.replace("\n", " ").split("  ")[0]
    worst = max(served.requests, key=lambda request: request.total_ms / request.output_tokens)
    (request,) = command_json("why", served.folder, "--request", worst.id)["requests"]
    assert max(request["causes_ms"], key=request["causes_ms"].get) == kind
    (cause,) = (cause for cause in request["causes"] if cause["kind"] == kind)
    assert [c["flag"] for c in cause["changes"]] == [c["flag"] for c in first["changes"]]
    assert (
        command_json("compare", served.folder, served.folder)["new"]["findings"][0]["kind"] == kind
    )


def directions(finding):
    """Only raw rows allow a replay, which may choose another value."""
    changes = finding["changes"]
    return [(c["flag"], type(c["value"]) is int and c["value"] > (c["now"] or 0)) for c in changes]


def command_json(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def test_the_page_opens_with_huge_prompts_in_the_api_server(tmp_path):
    folder = simulate(tmp_path, **planted.HUGE_PROMPTS).folder
    command("report", folder, "-o", page := tmp_path / "page.html")
    shown = {kind: page.read_text().find(cause.headline) for kind, cause in CAUSES.items()}
    assert [kind for kind, place in shown.items() if place >= 0] == ["api_server"]
