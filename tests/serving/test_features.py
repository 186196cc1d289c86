"""Features that are used badly and then well, with a client as the witness.

Each cause must come first in `summary`, `top`, the alerts and the worst request's `why`, and its
cure must improve what the client saw. Run it with -s for those figures.
"""

import json
import time
from statistics import median

import pytest

from scripts import demo_client
from scripts.demo_client import user
from tests.rig import read_series
from tests.serving import checks, engine_checks, features
from tests.serving.engine_checks import SAVED_S, Case, problems
from tests.serving.features import asking, chats, questions, timestamp
from tests.serving.server import ROOT, SMOLLM, Server, probe_json
from vllm_probe.formats import layout

pytestmark = pytest.mark.extended
LONG = ("--max-model-len", 2048, "--max-num-batched-tokens", 2048, "--block-size", 32)
FIRST, BETWEEN = "first_token", "inter_token"


def started(server):
    """Its first requests run cold."""
    server.ready().client.run(chats("warm-up", requests=1, tokens=20))
    return server


def planted(kind, run_case, tmp_path, attempts=3):
    """On a shared machine a real wait for a CPU can cost more. Any other cause is wrong."""
    for attempt in range(attempts):
        case = run_case(attempt)
        worst = max(case.replies, key=lambda reply: reply.total_ms)
        first = (
            problems(case.summary)[:1],
            engine_checks.why(case.folder, worst.id)["causes"][0]["kind"],
        )
        if first == ([kind], kind):
            case.assert_top_and_the_alerts_agree(tmp_path)
            return case
        assert case.summary["delays"]["cost_s"]["host_contention"] > 0, case.summary["findings"]
    pytest.fail(f"{first} came first: {case.summary['findings']}")


def assert_cured(kind, bad, good, wait, figure="p50_ms"):
    before, after = (case.latency[wait][figure] for case in (bad, good))
    print(f"{kind}: {wait} {figure} {before:.0f} -> {after:.0f}")
    assert after < before / 1.5
    assert kind not in problems(good.summary)


def advised(case):
    change = case.summary["findings"][0]["changes"][0]
    return change["flag"], change["value"]


def assert_startup_is_the_clients(server, waited_s):
    time.sleep(1)
    startup = json.loads((server.folder / layout.LAUNCH).read_text())["startup"]
    print(f"/health answered after {waited_s:.1f} s: {startup}")
    assert sum(startup["phases_s"].values()) == pytest.approx(waited_s, rel=0.05)
    assert startup["phases_s"]["other"] < 0.15 * waited_s
    assert server.metric("vllm_probe_startup_seconds") == pytest.approx(startup["total_s"], abs=0.1)
    return startup


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    folder, began_s = tmp_path_factory.mktemp("features"), time.monotonic()
    flags = (*LONG, "--num-gpu-blocks-override", 200, *features.CONNECTOR)
    with Server("0.32", folder, "dense", *flags, PYTHONPATH=ROOT) as server:
        server.ready()
        server.waited_s = time.monotonic() - began_s
        yield started(server)
        checks.assert_no_faults(server)
        paths = [*server.directory.rglob("*"), *checks.shared_memory(server)]
        checks.assert_in_no_file(paths, features.SCHEMA_WORD, "thunder", "Question")


class TestCuredByTheClient:
    def test_the_phases_of_start_up_add_up(self, server):
        saved = assert_startup_is_the_clients(server, server.waited_s)
        assert probe_json("summary", server.folder)["startup"]["phases_s"] == saved["phases_s"]

    def test_a_timestamp_before_a_shared_prompt(self, server, tmp_path):
        server.client.run(questions("shared", requests=1))
        good = Case(server, questions("shared", after=timestamp, requests=24))
        server.client.run(questions("shared", before=timestamp, requests=1))
        stamped = lambda _: Case(server, questions("shared", before=timestamp, requests=24))  # noqa: E731
        bad = planted("prefix_cache", stamped, tmp_path)
        assert bad.summary["scheduler"]["cached_tokens"] == 0
        assert_cured("prefix_cache", bad, good, FIRST)

    def test_top_p_with_penalties(self, server, tmp_path):
        def run(attempt, **options):
            return Case(server, chats(attempt, requests=1) + chats("b", requests=1, **options))

        bad = planted("sampling", lambda attempt: run(attempt, **features.TOP_P), tmp_path)
        assert "top-p and penalties" in bad.summary["findings"][0]["text"]
        assert "50% asked for top-p" in bad.summary["findings"][0]["evidence"][0]
        assert_cured("sampling", bad, run(0), BETWEEN)

    def test_a_slow_fetch_on_a_decode_node(self, server, tmp_path):
        def run(attempt, seconds=0.7):
            users = [user((attempt, seconds, n), 2, 300, 30) for n in range(3)]
            return Case(server, asking(users, kv_transfer_params={"fetch_s": seconds}))

        bad = planted("kv_transfer", run, tmp_path)
        assert list(bad.summary["phases"]) == ["decode"]
        counts = bad.summary["scheduler"]
        assert (counts["cached_tokens"], counts["external_tokens"]) == (0, 6 * 299)
        assert_cured("kv_transfer", bad, run(0, 0.001), FIRST)

    def test_a_request_with_several_samples_counts_once(self, server):
        time.sleep(1)
        since, tokens = engine_checks.moment(), server.metric("vllm_probe_output_tokens_total")
        ids = [server.complete(tokens=5, n=4, temperature=1)["id"] for _ in range(3)]
        time.sleep(SAVED_S)
        summary = probe_json("summary", server.folder, "--since", since, "--slo", "ttft:60000")
        assert summary["first_token"]["count"] == summary["slo"]["requests"] == 3
        assert server.metric("vllm_probe_output_tokens_total") - tokens == 3 * 4 * 5
        assert engine_checks.why(server.folder, ids[0])["output_tokens"] == 5

    def test_a_new_schema_in_each_request(self, server, tmp_path):
        users = chats("schemas", requests=4, tokens=4)
        server.client.run(same := features.with_schemas(users, lambda: 1))
        bad = planted("grammar", lambda _: Case(server, features.with_schemas(users)), tmp_path)
        assert_cured("grammar", bad, Case(server, same), FIRST)

    def test_prompt_logprobs(self, server, tmp_path):
        def run(attempt, **options):
            return Case(server, chats(attempt), then=features.scoring(server, **options))

        bad = planted("sampling", lambda attempt: run(attempt, prompt_logprobs=20), tmp_path)
        assert "prompt logprobs" in bad.summary["findings"][0]["text"]
        assert_cured("sampling", bad, run(0), BETWEEN, "max_ms")

    @pytest.mark.parametrize(
        ("kind", "seconds", "prompt_tokens", "text"),
        [("hold_s", 2, 1500, "kept for another server"), ("block_s", 0.3, 300, "Steps waited")],
    )
    def test_a_connector_that_keeps_the_cache_or_blocks_steps(
        self, server, tmp_path, kind, seconds, prompt_tokens, text
    ):
        def run(attempt, seconds=seconds):
            users = [user((kind, attempt, seconds, n), 3, prompt_tokens, 2) for n in range(3)]
            return Case(server, asking(users, kv_transfer_params={kind: seconds}))

        bad = planted("kv_transfer", run, tmp_path)
        assert text in bad.summary["findings"][0]["text"]
        assert_cured("kv_transfer", bad, run(0, 0.001), FIRST, "max_ms")

    def test_a_prefill_node_that_only_keeps_its_cache_is_not_idle(self, server):
        server.complete(user("kept", 1, 1500, 1)[0].prompt, 1, kv_transfer_params={"hold_s": 4})
        time.sleep(2.5)
        assert server.metric("vllm_probe_requests", state="held") == 1
        assert server.metric("vllm_probe_kv_cache_usage_ratio") > 0.2
        time.sleep(4)
        assert server.metric("vllm_probe_kv_cache_usage_ratio") == 0


def before_and_after(tmp_path, kind, flags, users, cure=None, warm=None):
    """The second server has the advised flag, unless `cure` gives its flags."""
    with Server("0.32", tmp_path / "bad", "dense", *flags) as server:
        started(server).client.run(warm or users)
        bad = planted(kind, lambda _: Case(server, users), tmp_path)
    with Server("0.32", tmp_path / "good", "dense", *(cure or (*flags, *advised(bad)))) as server:
        started(server).client.run(warm or users)
        return bad, Case(server, users)


def test_more_prefixes_than_the_cache_holds(tmp_path):
    flags, users = (*LONG, "--num-gpu-blocks-override", 200), questions(0, prefixes=6, requests=24)
    bad, good = before_and_after(tmp_path, "prefix_cache", flags, users)
    counts = good.summary["scheduler"]
    hits = counts["cached_tokens"] / counts["prompt_tokens"]
    assert f"twice as large would hit about {hits:.0%}" in bad.summary["findings"][0]["evidence"][0]
    assert_cured("prefix_cache", bad, good, FIRST)


def test_a_prefix_cache_that_is_off(tmp_path):
    flags, users = (*LONG, "--no-enable-prefix-caching"), questions(0, requests=24)
    bad, good = before_and_after(tmp_path, "prefix_cache", flags, users, cure=LONG)
    assert advised(bad) == ("--enable-prefix-caching", True)
    assert_cured("prefix_cache", bad, good, FIRST)


def test_six_adapters_in_one_slot(tmp_path):
    users = features.with_adapters(chats("adapters", users=6, tokens=20))
    bad, good = before_and_after(tmp_path, "lora", features.lora_flags(tmp_path), users)
    assert advised(bad) == ("--max-loras", 6)
    records = read_series(bad.folder, layout.RECORDS)
    assert {name for each in records for name in each["regions"]} >= {"lora.read", "lora.copy"}
    assert_cured("lora", bad, good, FIRST)


def test_drafts_that_are_useless_and_drafts_that_pay(tmp_path):
    drafts = {"method": "ngram", "num_speculative_tokens": 15, "prompt_lookup_min": 1}
    flags = "--speculative-config", json.dumps(drafts | {"prompt_lookup_max": 2})
    users = chats(
        "drafts", users=4, tokens=64, temperature=1, allowed_token_ids=list(range(100, 108))
    )
    with Server("0.32", tmp_path / "with", "dense", *flags) as server:
        started(server)
        bad = planted("speculation", lambda _: Case(server, users), tmp_path)
        # Random weights repeat one token when they are greedy.
        paying = Case(server, chats("greedy", users=2, requests=4, tokens=200))
        engine_checks.assert_counts_are_vllms(server)
    assert "speculation" not in problems(paying.summary)
    assert advised(bad) == ("--speculative-config", False)
    with Server("0.32", tmp_path / "without") as server:
        good = Case(started(server), users)
    before, after = (median(reply.total_ms for reply in case.replies) for case in (bad, good))
    print(f"speculation: a request's median {before:.0f} -> {after:.0f}")
    assert after < before / 1.5


def assert_one_id_for_all_is_no_one_request(server):
    since = engine_checks.moment()
    for _ in range(3):
        time.sleep(1)
        server.request("/v1/embeddings", {"input": ["a", "b"]}, **{"X-Request-Id": "same"})
    time.sleep(SAVED_S)
    waits = probe_json("summary", server.folder, "--since", since)["result"]
    assert waits["count"] == 3
    assert waits["max_ms"] < 1000


def test_a_bulk_client_on_an_embedding_server(tmp_path):
    def run(name, *flags, **bulk_options):
        limits = "--max-model-len", 256, "--max-num-seqs", 32
        with Server("0.32", tmp_path / name, features.EMBEDDER, *limits, *flags) as server:
            features.queries_beside_bulk(server.ready(), 0)
            replies = []
            send = lambda: replies.extend(features.queries_beside_bulk(server, 4, **bulk_options))  # noqa: E731
            case = Case(server, [[]], then=send)
            case.assert_top_and_the_alerts_agree(tmp_path)
            assert_one_id_for_all_is_no_one_request(server)
            checks.assert_no_faults(server)
        queries, bulk = replies
        assert case.summary["result"]["count"] == len(queries) + len(bulk)
        longest_ms = max(ms for _, ms in queries + bulk)
        assert case.summary["result"]["max_ms"] == pytest.approx(longest_ms, rel=0.15)
        worst_id, worst_ms = max(queries, key=lambda each: each[1])
        print(
            f"{name}: queries' median {median(ms for _, ms in queries):.0f}, longest {worst_ms:.0f}"
        )
        kind = engine_checks.why(case.folder, worst_id)["causes"][0]["kind"]
        return case, kind, worst_ms

    first, kind, first_ms = run("first")
    assert problems(first.summary)[0] == kind == "queueing"
    second, _, second_ms = run("second", *advised(first), priority=1)
    assert problems(second.summary)[0] == "prefill_interference"
    _, _, third_ms = run("third", *advised(first), *advised(second), priority=1)
    assert first_ms > 1.3 * second_ms > 2.5 * third_ms


def test_images(tmp_path):
    with Server("0.32", tmp_path, *features.VISION, "--max-num-batched-tokens", 160) as server:
        features.with_images(started(server), requests=1)()

        def run(attempt):
            users = chats(attempt, requests=1, tokens=120)
            return Case(server, users, then=features.with_images(server, users=2, requests=4))

        bad = planted("encoder", run, tmp_path)
        assert_cured("encoder", bad, Case(server, chats(0)), BETWEEN, "p99_ms")
        huge = Case(server, [[]], then=features.with_images(server, 3, 2, side=3000))
        assert problems(huge.summary)[0] == "api_server"
        assert "preparing media" in huge.summary["findings"][0]["text"]
        Case(server, [[]], then=features.with_images(server, 3, 1, images=4))
        waited = server.metric("vllm_probe_delay_reason_seconds_total", reason="budget")
        assert waited > 0.5
        checks.assert_no_faults(server)


def test_a_peers_prefills_are_no_pause(tmp_path, monkeypatch):
    """The CPU lacks two collectives that the experts need, and planted/ supplies them."""
    monkeypatch.setattr(demo_client.OPENER, "addheaders", [("X-data-parallel-rank", "0")])

    def run(name, *flags):
        with Server("0.32", tmp_path / name, "moe", "-dp", 2, *LONG, *flags, faults=True) as server:
            prompts = features.scoring(started(server), 16, 1900, {"X-data-parallel-rank": "1"})
            return Case(server, chats(name, requests=1, tokens=20), then=prompts)

    bad = run("bad")
    assert problems(bad.summary)[0] == "data_parallel"
    assert not {"gap", "slow_forward", "unexplained"} & set(problems(bad.summary))
    worst = engine_checks.why(bad.folder, bad.longest_gap.id)
    assert worst["causes"][0]["kind"] == "data_parallel"
    before, after = (c.latency[BETWEEN]["p99_ms"] for c in (bad, run("good", *advised(bad))))
    print(f"data_parallel: {BETWEEN} p99_ms {before:.0f} -> {after:.0f}")
    assert after < before / 1.3


def test_start_up_cold_and_warm(tmp_path):
    caches = {"HF_HOME": tmp_path / "hub", "VLLM_CACHE_ROOT": tmp_path / "cache"}
    caches |= {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor", "TORCH_COMPILE_DISABLE": None}
    # The CPU's own way to compile cannot load what it has cached.
    caches["PYTHONPATH"], found = ROOT / "tests/serving/gpu_compile", []
    for name in ("cold", "warm"):
        began_s = time.monotonic()
        with Server("0.32", tmp_path / name, SMOLLM, eager=False, **caches) as server:
            found.append(assert_startup_is_the_clients(server.ready(), time.monotonic() - began_s))
    cold, warm = found
    assert [(each["weights_cached"], each["compile_cached"]) for each in found] == [
        (False, False),
        (True, True),
    ]
    assert warm["phases_s"]["compile"] < cold["phases_s"]["compile"] / 2


def test_the_newest_runner_and_the_models_own_sampling_options(tmp_path):
    defaults = "--override-generation-config", json.dumps({"repetition_penalty": 1.1, "top_k": 0})
    with Server(
        "0.35", tmp_path, "dense", *defaults, *features.CONNECTOR, PYTHONPATH=ROOT
    ) as server:
        server.ready().complete(tokens=16)
        server.complete([7] * 300, kv_transfer_params={"fetch_s": 1})
        time.sleep(SAVED_S)
        costs = probe_json("summary", server.folder)["delays"]["cost_s"]
        checks.assert_no_faults(server)
    observed = json.loads((server.folder / layout.LAUNCH).read_text())["observed"]
    assert observed["sampling_defaults"] == ["penalties"]
    assert costs["sampling"] > 0
    assert costs["kv_transfer"] == pytest.approx(1, abs=0.3)
