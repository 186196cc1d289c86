"""What features cost, against the same simulated traffic without them."""

import json
import shutil

import msgspec
import pytest

from tests.rig import read_series
from tests.unit.analysis.engine_model import FEATURES, FEW_SEQS, simulate
from tests.unit.analysis.workload import command, summary, write_jsonl
from vllm_probe.formats import layout
from vllm_probe.formats.options import TOP_P


def problems(result):
    return [each["kind"] for each in result["findings"] if each["problem"]]


def request_s(served):
    return sum(request.total_ms for request in served.requests) / 1000


@pytest.mark.parametrize("overlap", [0, 0.9])
@pytest.mark.parametrize("kind", FEATURES)
def test_the_parts_still_add_up_to_the_requests_time(tmp_path, kind, overlap):
    served = simulate(tmp_path, overlap=overlap, **FEATURES[kind])
    result = summary(served.folder)
    delays = result["delays"]
    assert problems(result)[0] == kind
    assert delays["request_s"] == pytest.approx(request_s(served), rel=0.03 + overlap / 5)
    parts_s = delays["ordinary_s"] + sum(delays["cost_s"].values())
    assert parts_s == pytest.approx(delays["request_s"])
    assert delays["cost_s"]["unexplained"] < 0.02 * delays["request_s"]


@pytest.mark.parametrize(
    ("kind", "used", "without"),
    [
        ("sampling", {"options": (TOP_P, 1, 8)}, {}),
        ("kv_transfer", {"with_prefill": ("kv.transfer", 300)}, {}),
        ("data_parallel", FEATURES["data_parallel"], {}),
        ("speculation", {"drafts": 8, "acceptance": 0, "token_ms": 0.5}, {"token_ms": 0.5}),
    ],
)
def test_a_cost_is_about_what_the_requests_gain_without_the_feature(tmp_path, kind, used, without):
    # Far apart, so that slower steps do not also make larger batches.
    calm = {"per_second": 0.3, "requests": 40}
    slow, fast = (simulate(tmp_path / n, **calm, **own) for n, own in (("a", used), ("b", without)))
    cost_s, gain_s = (
        summary(slow.folder)["delays"]["cost_s"][kind],
        request_s(slow) - request_s(fast),
    )
    # Every step has drafts, so none shows how short a step without any would be.
    assert (0.1 if kind == "speculation" else 0.85) * gain_s < cost_s < 1.05 * gain_s


@pytest.mark.parametrize(
    "knobs",
    [
        {"drafts": 3, "acceptance": 0.8},
        # They gain little, and one step in two loses.
        {"drafts": 2, "acceptance": 0.4, "token_ms": 0.2},
        {"options": (TOP_P, 1, 0.3)},
        {"with_prefill": ("kv.transfer", 1)},
        {"missed": ("evicted_tokens", 0.9)},
        # Each request has the engine to itself, and its own encoding is what it asked for.
        {"with_prefill": ("model.encoder", 300), "per_second": 0.02, "requests": 20},
    ],
)
def test_a_feature_that_is_used_well_is_no_finding(tmp_path, knobs):
    assert summary(simulate(tmp_path, **knobs).folder)["healthy"]


def test_a_cheap_option_does_not_take_the_blame_for_a_queue(tmp_path):
    served = simulate(tmp_path, options=(TOP_P, 1, 2), **FEW_SEQS)
    assert problems(summary(served.folder))[0] in ("queueing", "overloaded")


def test_a_queue_behind_missed_prefixes_is_theirs(tmp_path):
    knobs = FEATURES["prefix_cache"] | {"per_second": 9, "max_num_batched_tokens": 512}
    result = summary(simulate(tmp_path, **knobs).folder)
    assert result["scheduler"]["max_waiting"] > 3
    assert problems(result)[0] == "prefix_cache"


@pytest.mark.parametrize(
    ("acceptance", "token_ms", "best"), [(0.03, 0.3, {False}), (0.45, 0.6, {1, 2})]
)
def test_the_best_number_of_drafts_follows_their_acceptance(tmp_path, acceptance, token_ms, best):
    knobs = FEATURES["speculation"] | {"acceptance": acceptance, "token_ms": token_ms}
    served = simulate(tmp_path, flags={"speculative.num_speculative_tokens": 8}, **knobs)
    first = summary(served.folder)["findings"][0]
    assert first["changes"][0]["value"] in best
    assert f"{acceptance:.0%}"[0] in first["evidence"][1].partition(": ")[2][:2]


def test_drafts_that_pay_are_a_fact_with_their_gain(tmp_path):
    found = summary(simulate(tmp_path, drafts=3, acceptance=0.8).folder)["findings"]
    (fact,) = [each for each in found if each["kind"] == "speculation"]
    assert not fact["problem"]
    assert "3 draft tokens would be about the best" in fact["text"]


def test_no_hits_are_shown_too(tmp_path):
    served = simulate(tmp_path)
    assert "Prefix cache: 0% of" in command("summary", served.folder).stdout.replace("\n", " ")


def test_an_engine_that_lacks_a_hook_does_not_see_that_cause(tmp_path):
    folder = simulate(tmp_path).folder
    (path,) = folder.glob("engine-*.json")
    write_jsonl(path, [json.loads(path.read_text()) | {"sees": ["lora"]}])
    costs = summary(folder)["delays"]["cost_s"]
    assert (costs["lora"], costs["sampling"], costs["encoder"]) == (0, None, None)


@pytest.mark.parametrize(
    "damage", [{"blocked": {"lora": -1}}, {"counts": {"top_p": None}}, {"blocked": {"<b>": 9}}]
)
def test_odd_counts_in_a_row_change_no_verdict(tmp_path, damage):
    served = simulate(tmp_path)
    (path,) = served.folder.glob("scheduler-*")
    rows = msgspec.to_builtins(served.engines[0].rows)
    write_jsonl(path, [*rows[:50], rows[50] | damage | {"waiting": 1}, *rows[51:]])
    assert problems(summary(served.folder)) == []


class TestCompare:
    @pytest.fixture
    def folders(self, tmp_path):
        """The same prompts, which first hit the cache and then do not."""
        knobs = {"output_tokens": (20, 30), "per_second": 2}
        base = simulate(tmp_path / "a", prompt_tokens=(90, 110), **knobs)
        rows = msgspec.to_builtins(base.engines[0].rows)
        for row in (row for row in rows if row.get("prompt_tokens")):
            row["cached_tokens"] = 2000 * row["began"]
            row["prompt_tokens"] += row["cached_tokens"]
        write_jsonl(next(base.folder.glob("scheduler-*")), rows)
        return base.folder, simulate(tmp_path / "b", prompt_tokens=(2090, 2110), **knobs).folder

    def test_a_fall_in_hits_comes_first(self, folders):
        assert command("compare", *folders).stdout.startswith(
            "The prefix cache's hits fell from 95% of the prompt tokens to 0%."
        )

    def test_a_rise_in_hits_follows_the_latency(self, folders):
        text = command("compare", *reversed(folders)).stdout
        rise = text.index("The prefix cache's hits went from 0% of the prompt tokens to 95%.")
        assert text.lower().index("first token") < rise

    def test_a_fall_within_one_period_is_named_and_a_rise_is_not(self, folders, tmp_path):
        base, new = (read_series(folder, layout.SCHEDULER) for folder in folders)
        for first, second, is_named in ((base, new, True), (new, base, False)):
            own = shutil.copytree(folders[0], tmp_path / str(is_named) / folders[0].name)
            shift = {
                key: first[-1][key] + 10**6 - second[0][key]
                for key in ("time_unix_us", "monotonic_us")
            }
            shift["step"] = first[-1]["step"] + 1
            later = [row | {key: row[key] + shift[key] for key in shift} for row in second]
            write_jsonl(next(own.glob("scheduler-*")), first + later)
            kinds = [each["kind"] for each in summary(own)["findings"] if each["problem"]]
            assert ("prefix_cache" in kinds) == is_named

    def test_the_gate_on_latency_fails(self, folders):
        failed = command("compare", *folders, "--fail-latency-above", 50, status=1)
        assert "The gate fails" in failed.stderr
        command("compare", *reversed(folders), "--fail-latency-above", 50)

    def test_the_gate_does_not_judge_a_few_waits(self, tmp_path):
        few = (simulate(tmp_path / n, requests=3, output_tokens=(2, 3)).folder for n in "ab")
        command("compare", *few, "--fail-latency-above", 5, status=2)
