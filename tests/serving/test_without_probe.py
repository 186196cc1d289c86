"""Real servers without the probe, with a real Prometheus scraping them.

Each planted cause must come first from the URL, from Prometheus and from the log. It is planted
again beside the probe, whose own folder must agree.
"""

import contextlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.demo_client import Request
from scripts.paced import paced_server, traffic
from tests.serving import features
from tests.serving.engine_checks import problems
from tests.serving.prometheus import scraping
from tests.serving.server import SMOLLM, Server, probe_command, probe_json
from tests.serving.test_v0 import ONE_PROCESS
from vllm_probe.causes import CAUSES

pytestmark = pytest.mark.extended
FLAGS = ("--max-model-len", 3072, "--max-num-batched-tokens", 2048, "--block-size", 32)
FLAGS += ("--max-num-seqs", 8, "--num-gpu-blocks-override", 280)
DRAFTS = {"method": "ngram", "num_speculative_tokens": 15, "prompt_lookup_min": 1}
WITHOUT = {"BI100_PROFILE": None, "VLLM_LOG_STATS_INTERVAL": 2}
_SALTS = itertools.count()


def clients(count, requests, prompt, output, prefixes=()):
    own = traffic(count * requests, 1, prompt, output, 0.05, prefixes, salt=next(_SALTS))
    return [
        [Request(each.prompt, each.output_tokens) for each in own[n::count]] for n in range(count)
    ]


def arrivals(count, per_s, prompt, output):
    return [[each] for each in traffic(count, per_s, prompt, output, 0, salt=next(_SALTS))]


def useless_drafts():
    options = {"temperature": 1, "allowed_token_ids": list(range(100, 108))}
    return features.chats("drafts", users=4, requests=6, tokens=64, **options)


# The traffic before, the traffic that is watched, its first finding, and the limits that hold.
CASES = {
    "healthy": (list, lambda: clients(3, 6, 40, 80), None, None),
    "few sequences": (list, lambda: clients(24, 3, 40, 60), "queueing", "max_num_seqs"),
    "full cache": (list, lambda: clients(8, 1, 1400, 330), "preemption", "kv_cache"),
    # By turns, prompts fill its steps and requests fill its batch.
    "overload": (list, lambda: arrivals(140, 14, 900, 16), "overloaded", "max_num_seqs", "other"),
    "fall in hits": (
        lambda: clients(1, 130, 20, 2, (1, 2000)),
        lambda: clients(1, 36, 2020, 2),
        "prefix_cache",
        None,
    ),
    "useless drafts": (list, useless_drafts, "speculation", None),
}


def server_for(name, folder, **variables):
    if name == "useless drafts":
        drafts = json.dumps(DRAFTS | {"prompt_lookup_max": 2})
        return Server("0.32", folder, "dense", "--speculative-config", drafts, **variables)
    return paced_server(folder, *FLAGS, **variables)


@contextlib.contextmanager
def watched(name, folder):
    with server_for(name, folder, **WITHOUT) as server:
        server.ready().complete([100] * 40)
        assert "vllm_probe" not in server.request("/metrics")
        with scraping([server.port], folder) as query:
            yield server, query.url


def plant(name, server, during=lambda: None):
    """What `during` returned, and the options that select the traffic's period."""
    before, users, *_ = CASES[name]
    since = time.time()
    if earlier := before():
        server.client.run(earlier)
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(server.client.run, users())
        time.sleep(1)
        seen = during()
        load.result()
    time.sleep(2.5)
    return seen, ("--since", f"{since:.0f}", "--until", f"{time.time():.0f}")


def assert_every_source_names_it(name, server, prometheus):
    def watch():
        with ThreadPoolExecutor(1) as pool:
            top = pool.submit(probe_command, "top", server.url)
            return probe_json("summary", server.url), top.result().stdout

    kind, *limits = CASES[name][2:]
    (at_url, top), period = plant(name, server, watch)
    found = [
        at_url,
        *(probe_json("summary", each, *period) for each in (prometheus, server.log_path)),
    ]
    for summary in found:
        print(f"{name}, {summary['source']}: {summary['verdict']}")
        assert problems(summary)[:1] == [kind] * bool(kind), summary
        assert summary["scheduler"]["limit"] in limits, summary
    assert " ".join(top.split()).startswith(at_url["verdict"] if kind else "No problem shows"), top
    return found


def test_one_server_through_three_states(tmp_path):
    with watched("healthy", tmp_path) as (server, prometheus):
        for name in ("healthy", "few sequences", "full cache"):
            found = assert_every_source_names_it(name, server, prometheus)
    assert {each["findings"][0]["changes"][0]["flag"] for each in found} == {
        "--num-gpu-blocks-override"
    }
    assert found[-1]["startup"]["total_s"] > 0


@pytest.mark.parametrize("name", CASES)
def test_each_source_agrees_with_the_probes_folder(name, tmp_path):
    with watched(name, tmp_path / "without") as (server, prometheus):
        assert_every_source_names_it(name, server, prometheus)
    kind = CASES[name][2]
    with server_for(name, tmp_path / "with") as server:
        server.ready().complete([100] * 40)
        at_url, period = plant(name, server, lambda: probe_json("summary", server.url))
        summary = probe_json("summary", server.folder, *period)
    print(f"{name}, folder: {summary['verdict']}")
    assert problems(summary)[:1] == [kind] * bool(kind), summary["findings"]
    assert kind not in CAUSES or kind in problems(at_url)


@pytest.mark.parametrize("version", ["0.6.3", "0.10.2", "0.19.1", "0.35"])
def test_other_releases_names_and_lines(version, tmp_path):
    flags = ("--max-num-seqs", 2, *ONE_PROCESS * (version == "0.6.3"))
    with Server(version, tmp_path, SMOLLM, *flags, **WITHOUT) as server:
        server.ready().complete()
        with ThreadPoolExecutor(1) as pool:
            tokens = 10 if version == "0.35" else 60
            load = pool.submit(server.complete_all, ["Once upon a time"] * 10, [tokens] * 10)
            time.sleep(1)
            at_url = probe_json("summary", server.url)
            load.result()
    for summary in (at_url, probe_json("summary", server.log_path)):
        assert (problems(summary)[0], summary["scheduler"]["limit"]) == ("queueing", "max_num_seqs")
        assert summary["findings"][0]["changes"][0]["now"] == 2
    assert at_url["inter_token"]["p50_ms"] > 0
    assert summary["startup"]["total_s"] > 0
