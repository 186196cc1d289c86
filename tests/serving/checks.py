"""What must hold on every real server, whatever its version and layout."""

import contextlib
import gzip
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
from array import array
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from tests.serving.server import API_KEY, HF_TOKEN, free_port, probe_json, until
from vllm_probe.agent.peers import SHM
from vllm_probe.formats.record import Record

MARKER = "zqx-planted-prompt-marker"
# Prompts longer than a step's token budget, so that they are prefilled in chunks.
CHUNKED = ("--max-num-batched-tokens", 32, "--no-enable-prefix-caching")

STEPS_OF_64 = ("--max-num-batched-tokens", 64, "--enable-chunked-prefill")


def mixed_traffic(server):
    prompts = [f"{MARKER} {'and then some ' * length}" for length in (1, 9, 17, 4)]
    return server.new_records(lambda: server.complete_all(prompts, [9, 4, 6, 1]))


def token_traffic(server):
    """376 prompt tokens, and 68 after the first. With steps of 64, the first prompt ends in one."""
    lengths, tokens = (65, 10, 1, 150, 33, 7, 90, 20), (5, 8, 4, 12, 20, 3, 9, 15)
    first, *others = [random.Random(n).choices(range(100, 40_000), k=n) for n in lengths]
    return server.new_records(
        lambda: [server.complete(first, tokens[0]), *server.complete_all(others, tokens[1:])]
    )


def assert_token_counts(server, records):
    """On each of two ranks, in the records and in the metrics."""
    ranks, prefill, decode = by_rank(records), 376, 68
    assert sorted(ranks) == [(0, 0, 0), (0, 0, 1)]
    for (_, _, rank), own in ranks.items():
        assert (total(own, "prefill_tokens"), total(own, "decode_tokens")) == (prefill, decode)
        for phase, tokens in (("prefill", prefill), ("decode", decode)):
            labels = {"tp_rank": str(rank), "phase": phase}
            assert server.metric("vllm_probe_tokens_total", **labels) == tokens


def by_rank(records):
    ranks = defaultdict(list)
    for record in records:
        facts = record["metadata"]
        ranks[facts["dp_rank"], facts["pp_rank"], record["tp_rank"]].append(record)
    return dict(ranks)


def total(records, key):
    return sum(record["metadata"][key] for record in records)


def steps(records):
    return [record["metadata"]["step"] for record in records]


def assert_tokens_add_up(records, responses):
    usage = [response["usage"] for response in responses]
    assert total(records, "prefill_tokens") == sum(each["prompt_tokens"] for each in usage)
    assert total(records, "decode_tokens") == sum(each["completion_tokens"] - 1 for each in usage)


def assert_every_forward_once(records, responses, ranks):
    found = by_rank(records)
    assert sorted(found) == ranks
    assert len({record["metadata"]["run"] for record in records}) == 1
    first = steps(found[ranks[0]])
    assert first == list(range(first[0], first[0] + len(first)))
    for own in found.values():
        assert steps(own) == first
        assert_tokens_add_up(own, responses)
    for record in records:
        msgspec.convert(record, Record)
        assert record["model_forward_event_count"] == 1


def forward_ms(record):
    return sum(v["total_ms"] for k, v in record["regions"].items() if k.startswith("step."))


def layer_counts(layers, *, feed_forward="layer.mlp", tp=1):
    per_layer = ("layer.input_norm", "layer.full_attn", "full_attn.attention")
    counts = dict.fromkeys((*per_layer, "layer.post_attn_norm", feed_forward), layers)
    once = ("step.execute", "step.sample", "model.forward", "model.embed", "model.final_norm")
    counts |= dict.fromkeys((*once, "model.logits"), 1)
    # One after the embedding, and one after each attention and each feed-forward block.
    return counts | ({"tp.all_reduce": 1 + 2 * layers} if tp > 1 else {})


def compiled_counts(layers, **layout):
    """Compiled code has one region for the norms, which is each stretch between two blocks."""
    counts = layer_counts(layers, **layout)
    del counts["layer.input_norm"], counts["layer.post_attn_norm"]
    return counts | {"layer.norms": 2 * layers - 1}


def unattributed_share(records):
    models = [r["regions"]["model.forward"] for r in records if r["metadata"]["detail"]]
    return sum(m["self_ms"] for m in models) / sum(m["total_ms"] for m in models)


@contextlib.contextmanager
def under_load(server, lengths=(150, 190)):
    """Two requests at a time, all of which must succeed."""
    done = threading.Event()

    def load(length):
        tokens = []
        while not done.is_set():
            tokens.append(server.complete(f"{MARKER} once", length)["usage"]["completion_tokens"])
        return tokens

    with ThreadPoolExecutor(2) as pool:
        users = [pool.submit(load, length) for length in lengths]
        try:
            yield
        finally:
            done.set()
        assert [set(user.result()) for user in users] == [{length} for length in lengths]


def assert_captured(server, regions, ranks=1, steps=6):
    """Returns what `capture` printed. The server must be under load."""
    result = probe_json("capture", server.directory, "--steps", steps)
    assert sorted(trace["rank"] for trace in result["traces"]) == list(range(ranks))
    assert all(1 <= trace["steps"] <= steps for trace in result["traces"])
    assert {row["region"] for row in result["regions"] if row["self_ms"]} >= set(regions)
    assert result["unclassified_share"] <= 0.05
    assert_in_no_file([Path(trace["file"]) for trace in result["traces"]])
    return result


def assert_regions(records, counts):
    detailed = [record for record in records if record["metadata"]["detail"]]
    assert detailed
    for record in detailed:
        assert {name: region["count"] for name, region in record["regions"].items()} == counts
    for record in records:
        own_ms = sum(region["self_ms"] for region in record["regions"].values())
        assert own_ms == pytest.approx(forward_ms(record), abs=1e-3)


def logged_records(server):
    tagged = [line for line in server.log.split("\n") if "[BI100_PROFILE_EVENT] {" in line]
    return [json.loads(line.partition("[BI100_PROFILE_EVENT] ")[2]) for line in tagged]


def assert_no_faults(server):
    lost = ("vllm_probe_errors_total", "vllm_probe_dropped_total", "vllm_probe_not_recording")
    assert [sample for sample in server.metrics() if sample.name in lost] == []
    assert "This vLLM has no" not in server.log


def serve_metrics(directory):
    """The lines of one scrape of `vllm-probe serve-metrics`."""
    port = free_port()

    def scrape():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()

    command = Path(sys.executable).with_name("vllm-probe")
    with subprocess.Popen([command, "serve-metrics", directory, "--port", str(port)]) as exporter:
        try:
            return until(scrape, 30, "scrape").split("\n")
        finally:
            exporter.kill()


def bundle_within(server, kind, since_s, limit_s=5):
    left_s = since_s + limit_s - time.monotonic()
    return until(lambda: server.bundles(kind), left_s, f"{kind} bundle")[-1]


def assert_explained(path, kind, rank):
    verdict = probe_json("explain", path)
    assert (verdict["kind"], verdict["rank"]) == (kind, rank), verdict


def shared_memory(server):
    """The probe's files in /dev/shm that the server's engine has mapped, and those beside them."""
    maps = Path(f"/proc/{server.pid_of('engine')}/maps").read_text()
    (folder,) = set(re.findall(rf"{SHM}/vllm-probe[^/]+", maps))
    return list(Path(folder).iterdir())


def spellings(token_ids):
    """As text and in binary. A single id would not do, since some duration may equal it."""
    texts = [separator.join(map(str, token_ids)) for separator in (",", ", ", " ")]
    return texts + [array(code, token_ids).tobytes() for code in "iq"]


def assert_in_no_file(paths, *private):
    for path in filter(Path.is_file, paths):
        data = path.read_bytes()
        if path.suffix == ".gz":
            data += gzip.decompress(data)
        for each in map(os.fsencode, (MARKER, API_KEY, HF_TOKEN, "cmpl-", *private)):
            assert each not in data, f"{each} is in {path.name}"


def assert_nothing_private(server):
    paths = list(server.directory.rglob("*"))
    assert any(path.suffix == ".crash" for path in paths)
    assert_in_no_file(paths)
